"""HalfCheetah's target velocities, a task set for meta-learning (Finn et al. 2017, arXiv:1703.03400)."""

from typing import Any

import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from rl_lightning.core import checks

_PEARLS_SEED = 1337


class HalfCheetahVel(HalfCheetahEnv):
    """Each step pays minus the gap to an unseen velocity, less a cost of control. A task is that velocity.

    The velocities, from 0 to 3, and the reward are those of PEARL's code, which holds out the last 30 of 130.
    Other arguments are those of HalfCheetah-v5.
    """

    def __init__(self, n_tasks: int = 130, ctrl_cost_weight: float = 0.05, **kwargs: Any) -> None:
        super().__init__(ctrl_cost_weight=ctrl_cost_weight, **kwargs)
        EzPickle.__init__(self, n_tasks, ctrl_cost_weight, **kwargs)
        draws = np.random.RandomState(_PEARLS_SEED)
        self.tasks = draws.uniform(0, 3, checks.count("n_tasks", n_tasks)).tolist()
        self.set_task(self.tasks[0])

    def set_task(self, task: float) -> None:
        self._velocity = checks.number("A task of HalfCheetahVel", task)

    def _get_rew(self, x_velocity: float, action: np.ndarray) -> tuple[float, dict[str, float]]:
        forward = -self._forward_reward_weight * abs(x_velocity - self._velocity)
        control = -self.control_cost(action)
        return forward + control, {"reward_forward": forward, "reward_ctrl": control}
