"""A policy at work on a group of envs."""

from collections.abc import Callable

import numpy as np
import torch

from rl_lightning.compiler.program import Program
from rl_lightning.core import devices
from rl_lightning.core.actions import blank_actions
from rl_lightning.core.policy import Policy, Step
from rl_lightning.envs.group import EnvGroup


class Acting:
    """Reads the group's arrays and writes its own, all in place, so that one step can be compiled.

    After `act`, `action` and `extras` hold the decision, and `previous_action` and `previous_reward` what
    the policy was shown. `policy` must be on `device` and in eval mode.
    """

    def __init__(
        self,
        policy: Policy,
        envs: EnvGroup,
        *,
        explore: bool,
        compiled: bool,
        device: torch.device = devices.CPU,
    ) -> None:
        self._policy = policy
        self._envs = envs
        self._explore = explore
        self._inlets: list[devices.Inlet] = []
        self._outlets = outlets = devices.Outlets(device)
        self.noise = np.zeros(policy.draw_noise(np.random.default_rng(0), envs.size).shape, np.float32)
        self.place = np.zeros(envs.size, np.float32)

        def given(array: np.ndarray) -> torch.Tensor:
            self._inlets.append(devices.Inlet(array, device))
            return self._inlets[-1].tensor

        self._action, previous_action = (
            [torch.from_numpy(leaf).to(device) for leaf in blank_actions(envs.spec.actions, envs.size)]
            for _ in range(2)
        )
        self._reward = given(envs.reward)
        self._state = {name: part.to(device) for name, part in policy.initial_state(envs.size).items()}
        self._extras: dict[str, torch.Tensor] = {}
        self._step = Step(
            envs.spec.observations.nest([given(leaf) for leaf in envs.observation]),
            envs.spec.actions.nest(previous_action),
            torch.zeros(envs.size, dtype=torch.float32, device=device),
            *map(given, (envs.first, envs.action_mask, self.noise, self.place)),
        )
        if compiled and device.type == "cpu":
            _transpose_weights_in_memory(policy)
        # Rehearse, to learn which extras there are and to get compiling over with.
        self._act()
        program = Program(self._act, policy, compiled=compiled, audited=False, device=device)
        while not program.is_settled:
            program()
        self.uses_team = program.replay is not None and program.replay.uses_team
        self._run: Callable[[], None] = (
            program.replay or self._act
        )  # Nobody else holds the policy: no guards.
        self.act = self._run if devices.shares_memory(device) else self._act_on_device
        self.forget()

        self.action = [outlets.add(leaf) for leaf in self._action]
        self.previous_action = [outlets.add(leaf) for leaf in previous_action]
        self.previous_reward = outlets.add(self._step.previous_reward)
        self.state = {name: outlets.add(part) for name, part in self._state.items()}
        self.extras = {name: outlets.add(extra) for name, extra in self._extras.items()}
        outlets.fetch()

    def forget(self) -> None:
        for name, part in self._policy.initial_state(self._envs.size).items():
            self._state[name].copy_(part)

    @torch.no_grad()
    def assess(self) -> dict[str, torch.Tensor]:
        """`Policy.assess`, once the envs have stepped. On the CPU only."""
        leaves = [torch.from_numpy(leaf) for leaf in self._envs.next_observation]
        return self._policy.assess(self._state, self._envs.spec.observations.nest(leaves))

    def _act_on_device(self) -> None:
        for inlet in self._inlets:
            inlet.send()
        self._run()
        self._outlets.fetch()

    @torch.no_grad()
    def _act(self) -> None:
        step, actions = self._step, self._envs.spec.actions
        for previous, last in zip(actions.unnest(step.previous_action), self._action, strict=True):
            previous.copy_(last).masked_fill_(step.first.view(-1, *[1] * (last.dim() - 1)), 0)
        step.previous_reward.copy_(self._reward)
        if not self._policy.outlives_episodes:
            step.previous_reward.masked_fill_(step.first, 0)
        action, state, extras = self._policy.act(step, self._state, self._explore)
        for target, leaf in zip(self._action, actions.unnest(action), strict=True):
            target.copy_(leaf)
        for name, part in state.items():
            self._state[name].copy_(part)
        for name, extra in extras.items():
            if name not in self._extras:
                self._extras[name] = torch.empty_like(extra, memory_format=torch.contiguous_format)
            self._extras[name].copy_(extra)


def _transpose_weights_in_memory(policy: Policy) -> None:
    """Lay weights out as a native product reads them, which it would otherwise do at every step."""
    for layer in policy.modules():
        if type(layer) is torch.nn.Linear and isinstance(layer.weight, torch.nn.Parameter):
            layer.weight.data = layer.weight.data.T.contiguous().T
