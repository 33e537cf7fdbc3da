"""Tiny tasks that make one property of an algorithm or a sampler visible."""

from rl_lightning.envs.tasks.dot import Dot
from rl_lightning.envs.tasks.maze import Maze
from rl_lightning.envs.tasks.point import Point
from rl_lightning.envs.tasks.point_mass import PointMass
from rl_lightning.envs.tasks.probes import Counter, Recall
from rl_lightning.envs.tasks.tic_tac_toe import TicTacToe

__all__ = ["Counter", "Dot", "Maze", "Point", "PointMass", "Recall", "TicTacToe"]
