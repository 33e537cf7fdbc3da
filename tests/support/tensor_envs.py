"""Envs on tensors for tests. Workers import this file, so it must not import Lightning."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_lightning import TensorEnv


class Countdown(TensorEnv):
    """It shows its episode's name, its age and the last action, and ends at an age that its name decides."""

    observation_space = spaces.Box(-10, 10, (3,))
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 5
    pay = 1.0

    def initial(self, n):
        return {"name": torch.rand(n), "age": torch.zeros(n, dtype=torch.int64), "last": torch.zeros(n)}

    def transition(self, state, action):
        age = state["age"] + 1
        state = {"name": state["name"], "age": age, "last": action.reshape(len(age), -1)[:, 0].float()}
        return state, self.pay * age, age > 7 * state["name"], {"cost": state["last"].abs()}

    def observation(self, state):
        return torch.stack([state["name"], state["age"].float(), state["last"]], 1)

    def picture(self, state):
        return np.full((4, 4, 3), int(state["age"]), np.uint8)

    def set_pay(self, pay):
        self.pay = pay


class Slippery(Countdown):
    """Its actions are numbers, and its transition draws."""

    action_space = spaces.Box(2, 4, (1,))

    def transition(self, state, action):
        return super().transition(state, action + 0.1 * torch.randn_like(action))


class Clocks:
    """A simulator whose env i ends after i + 2 steps: the even ones terminate, and the odd ones time out.

    It shows an env's number and age. As real ones do, it writes into the same tensors at every step.
    """

    made = 0

    def __init__(self, num_envs=4, device="cpu"):
        Clocks.made += 1
        self.num_envs, self.device, self.closed, self.ages_seen = num_envs, device, 0, []
        self.single_observation_space, self.single_action_space = (
            spaces.Box(0, 99, (2,)),
            spaces.Box(-3, 3, (1,)),
        )
        self.shown = torch.zeros(num_envs, 2, device=device)
        self.shown[:, 0] = self.number = torch.arange(num_envs, device=device)
        self.lifetime = self.number + 2

    def reset(self, *, seed=None, options=None):
        self.shown[:, 1] = 0
        return self.show(), {}

    def step(self, action):
        assert action.shape == (self.num_envs, 1) and action.device == self.shown.device
        self.shown[:, 1] += 1
        has_ended, is_even = self.shown[:, 1] >= self.lifetime, self.number % 2 == 0
        reward, info = self.shown[:, 1].clone(), self.before_reset(has_ended)
        self.restart(has_ended)
        return self.show(), reward, has_ended & is_even, has_ended & ~is_even, info

    def show(self):
        return self.shown

    def before_reset(self, has_ended):
        return {}

    def restart(self, has_ended):
        self.shown[:, 1].masked_fill_(has_ended, 0)

    def close(self):
        self.closed += 1


class LikeIsaacLab(Clocks, gymnasium.Env):
    """One `gymnasium.Env` for all, with groups of observations. The last one is withheld unless asked for."""

    def __init__(self, num_envs=4, device="cpu", compute_final_obs=False, is_finite_horizon=False):
        super().__init__(num_envs, device)
        space = self.single_observation_space
        self.single_observation_space = spaces.Dict(policy=space, critic=space)
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)

    def show(self):
        return {"policy": self.shown, "critic": 2 * self.shown}

    def before_reset(self, has_ended):
        final = {"final_obs": {name: each.clone() for name, each in self.show().items()}}
        log = {"log": {"Episode_Reward/alive": torch.full((), 3.0, device=self.device), "level": 2}}
        return log | (final if self.cfg.compute_final_obs else {})


class LikeManiSkill(Clocks, VectorEnv):
    """At an end, `info` is that of the reset, and holds the step's own."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def before_reset(self, has_ended):
        own = {"success": has_ended.clone(), "cost": self.shown[:, 1].clone()}
        if not has_ended.any():
            return own
        after = {"success": torch.zeros_like(has_ended), "cost": own["cost"] * ~has_ended}
        return after | {"final_observation": self.shown.clone(), "final_info": own, "_final_info": has_ended}


class ResetsNextStep(Clocks, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def restart(self, has_ended):
        self.shown[:, 1].masked_fill_(self.shown[:, 1] > self.lifetime, 0)
