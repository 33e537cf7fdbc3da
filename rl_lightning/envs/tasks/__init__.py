"""Tiny tasks that make one property of an algorithm or a sampler visible."""

from rl_lightning.envs.tasks.dot import Dot
from rl_lightning.envs.tasks.maze import Maze
from rl_lightning.envs.tasks.plane import ActionSign, Cross, Hazard, HiddenGoal, Plane
from rl_lightning.envs.tasks.point import Point
from rl_lightning.envs.tasks.point_mass import PointMass
from rl_lightning.envs.tasks.probes import Counter, Recall
from rl_lightning.envs.tasks.puzzles import Features, FourRooms, Lock, Opponent
from rl_lightning.envs.tasks.tic_tac_toe import TicTacToe

__all__ = [
    "ActionSign",
    "Counter",
    "Cross",
    "Dot",
    "Features",
    "FourRooms",
    "Hazard",
    "HiddenGoal",
    "Lock",
    "Maze",
    "Opponent",
    "Plane",
    "Point",
    "PointMass",
    "Recall",
    "TicTacToe",
]
