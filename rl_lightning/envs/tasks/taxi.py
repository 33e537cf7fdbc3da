"""Gymnasium's Taxi, driven by a breadth-first planner."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl_lightning.envs.macro_steps import MacroSteps

_SOUTH, _NORTH, _PICK_UP, _DROP_OFF = 0, 1, 4, 5
_IN_TAXI = 4


def planned_taxi(render_mode: str | None = None) -> MacroSteps:
    """A subgoal is whether to pick up or drop off, and a point on the map, for its nearest stand."""
    name = max(name for name in gymnasium.registry if name.startswith("Taxi-v"))
    subgoals = spaces.Tuple([spaces.MultiBinary(1), spaces.Box(0, 4, (2,))])
    return MacroSteps(gymnasium.make(name, render_mode=render_mode), plan, subgoals)


def plan(env: gymnasium.Env, observation: int, subgoal: Any) -> list[int]:
    taxi: Any = env.unwrapped
    (serves,), point = subgoal
    stand = taxi.locs[np.square(np.array(taxi.locs) - point).sum(1).argmin()]
    routes: dict[int, list[int]] = {observation: []}
    queue = deque(routes)
    while (decoded := tuple(taxi.decode(state := queue.popleft())))[:2] != stand:
        for move in range(_PICK_UP):
            if (reached := taxi.P[state][move][0][1]) not in routes:
                routes[reached] = [*routes[state], move]
                queue.append(reached)
    if serves:
        return [*routes[state], _DROP_OFF if decoded[2] == _IN_TAXI else _PICK_UP]
    return routes[state] or [_SOUTH if stand[0] else _NORTH]  # Into the wall.
