"""Gymnasium's four classic control tasks as `TensorEnv`s, with its dynamics, rewards and time limits."""

import math
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rl_lightning.envs.tensors.env import TensorEnv


def _symmetric(*highs: float) -> Box:
    return Box(-np.array(highs, np.float32), np.array(highs, np.float32))


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % math.tau - math.pi


class _Classic(TensorEnv):
    """The state is that of Gymnasium's env, which does the drawing."""

    original: ClassVar[str]
    _drawer: Any = None

    def __init__(self, render_mode: str | None = None, **limit: int | None) -> None:
        """`max_episode_steps` replaces the task's own."""
        self.max_episode_steps = limit.pop("max_episode_steps", self.max_episode_steps)
        if limit:
            raise TypeError(f"{type(self).__name__} takes no {min(limit)}. Subclass it to change the task.")
        self.render_mode = render_mode

    def observation(self, state: Tensor) -> Tensor:
        return state

    def picture(self, state: Tensor) -> Any:
        if self._drawer is None:
            self._drawer = gymnasium.make(self.original, render_mode="rgb_array").unwrapped
            self._drawer.reset(seed=0)
        self._drawer.state = state.double().numpy()
        return self._drawer.render()

    def close(self) -> None:
        if self._drawer is not None:
            self._drawer.close()


class CartPole(_Classic):
    """Barto, Sutton and Anderson (1983). The state is the cart's place and speed, and the pole's."""

    original, metadata = "CartPole-v1", {"render_modes": ["rgb_array"], "render_fps": 50}
    gravity, cart_mass, pole_mass, half_length, push, period = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    furthest, steepest = 2.4, math.radians(12)
    observation_space = _symmetric(2 * furthest, math.inf, 2 * steepest, math.inf)
    action_space = Discrete(2)
    max_episode_steps = 500

    def initial(self, n: int) -> Tensor:
        return torch.empty(n, 4).uniform_(-0.05, 0.05)

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        moment = self.pole_mass * self.half_length / mass
        drive = (2 * action - 1) * (self.push / mass) + moment * spin.square() * sin
        inertia = self.half_length * 4 / 3 - moment * cos.square()
        turning = (self.gravity * sin - cos * drive) / inertia
        state = state + self.period * torch.stack([speed, drive - moment * turning * cos, spin, turning], 1)
        has_fallen = (state[:, 0].abs() > self.furthest) | (state[:, 2].abs() > self.steepest)
        return state, torch.ones_like(speed), has_fallen


class Pendulum(_Classic):
    """The state is the angle from upright, and its rate."""

    original, metadata = "Pendulum-v1", {"render_modes": ["rgb_array"], "render_fps": 30}
    gravity, mass, length, period, fastest = 10.0, 1.0, 1.0, 0.05, 8.0
    observation_space = _symmetric(1, 1, fastest)
    action_space = _symmetric(2)
    max_episode_steps = 200

    def initial(self, n: int) -> Tensor:
        return torch.stack([torch.empty(n).uniform_(-high, high) for high in (math.pi, 1)], 1)

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-2, 2)
        cost = _wrapped(angle).square() + 0.1 * spin.square() + 0.001 * torque.square()
        turning = 1.5 * self.gravity / self.length * angle.sin() + 3 / (self.mass * self.length**2) * torque
        spin = (spin + self.period * turning).clamp(-self.fastest, self.fastest)
        angle = _wrapped(angle + self.period * spin)  # Float32 would lose digits after many turns.
        return torch.stack([angle, spin], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observation(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(_Classic):
    """Sutton (1996), with two links of unit mass, length and inertia. The state is two angles and rates."""

    original, metadata = "Acrobot-v1", {"render_modes": ["rgb_array"], "render_fps": 15}
    gravity, period, fastest = 9.8, 0.2, (4 * math.pi, 9 * math.pi)
    observation_space = _symmetric(1, 1, 1, 1, *fastest)
    action_space = Discrete(3)
    max_episode_steps = 500

    def initial(self, n: int) -> Tensor:
        return torch.empty(n, 4).uniform_(-0.1, 0.1)

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slopes = [self._rates(state, action - 1)]
        for share in (0.5, 0.5, 1.0):  # Runge-Kutta, of the fourth order.
            slopes.append(self._rates(state + share * self.period * slopes[-1], action - 1))
        state = state + self.period / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        upper, lower = _wrapped(state[:, :2]).unbind(1)
        spins = (
            spin.clamp(-most, most) for spin, most in zip(state[:, 2:].unbind(1), self.fastest, strict=True)
        )
        is_high = -upper.cos() - (upper + lower).cos() > 1
        return torch.stack([upper, lower, *spins], 1), is_high.float() - 1, is_high

    def observation(self, state: Tensor) -> Tensor:
        upper, lower, *spins = state.unbind(1)
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), *spins], 1)

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        upper, lower, upper_spin, lower_spin = state.unbind(1)
        sin, cos = lower.sin(), lower.cos()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        on_lower = 0.5 * self.gravity * (upper + lower).sin()
        on_upper = (
            on_lower + 1.5 * self.gravity * upper.sin() - sin * lower_spin * (0.5 * lower_spin + upper_spin)
        )
        net = torque + coupling / inertia * on_upper - 0.5 * upper_spin.square() * sin - on_lower
        lower_turning = net / (1.25 - coupling.square() / inertia)
        upper_turning = -(coupling * lower_turning + on_upper) / inertia
        return torch.stack([upper_spin, lower_spin, upper_turning, lower_turning], 1)


class MountainCar(_Classic):
    """Moore (1990). The state is the car's place and speed."""

    original, metadata = "MountainCar-v0", {"render_modes": ["rgb_array"], "render_fps": 30}
    gravity, push, fastest, left, right, flag = 0.0025, 0.001, 0.07, -1.2, 0.6, 0.5
    observation_space = Box(np.array([left, -fastest], np.float32), np.array([right, fastest], np.float32))
    action_space = Discrete(3)
    max_episode_steps = 200

    def initial(self, n: int) -> Tensor:
        return torch.stack([torch.empty(n).uniform_(-0.6, -0.4), torch.zeros(n)], 1)

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        place, speed = state.unbind(1)
        speed = speed + (action - 1) * self.push - self.gravity * (3 * place).cos()
        speed = speed.clamp(-self.fastest, self.fastest)
        place = (place + speed).clamp(self.left, self.right)
        speed = speed.masked_fill((place <= self.left) & (speed < 0), 0)
        return torch.stack([place, speed], 1), torch.full_like(place, -1), (place >= self.flag) & (speed >= 0)
