"""A policy at work on a group of envs."""

import numpy as np
import torch

from rl_lightning.compiler.program import Program
from rl_lightning.core.actions import blank_actions
from rl_lightning.core.policy import Policy, Step
from rl_lightning.envs.group import EnvGroup


class Acting:
    """Reads the group's arrays and writes its own, all in place, so that one step can be compiled.

    After `act`, `action` and `extras` hold the decision, and `previous_action` and `previous_reward` what
    the policy was shown. `policy` must be on the CPU and in eval mode.
    """

    def __init__(self, policy: Policy, envs: EnvGroup, *, explore: bool, compiled: bool) -> None:
        self._policy = policy
        self._envs = envs
        self._explore = explore
        self.action = blank_actions(envs.spec.actions, envs.size)
        self.previous_action = blank_actions(envs.spec.actions, envs.size)
        self.previous_reward = np.zeros(envs.size, np.float32)
        self.noise = np.zeros(policy.draw_noise(np.random.default_rng(0), envs.size).shape, np.float32)
        self.place = np.zeros(envs.size, np.float32)
        self.state = {name: part.numpy() for name, part in policy.initial_state(envs.size).items()}

        self._action = [torch.from_numpy(leaf) for leaf in self.action]
        self._reward = torch.from_numpy(envs.reward)
        self._state = {name: torch.from_numpy(part) for name, part in self.state.items()}
        self._extras: dict[str, torch.Tensor] = {}
        self._step = Step(
            envs.spec.observations.nest([torch.from_numpy(leaf) for leaf in envs.observation]),
            envs.spec.actions.nest([torch.from_numpy(leaf) for leaf in self.previous_action]),
            *map(
                torch.from_numpy, (self.previous_reward, envs.first, envs.action_mask, self.noise, self.place)
            ),
        )
        if compiled:
            _transpose_weights_in_memory(policy)
        # Rehearse, to learn which extras there are and to get compiling over with.
        self._act()
        self.extras = {name: extra.numpy() for name, extra in self._extras.items()}
        program = Program(self._act, policy, compiled=compiled, audited=False)
        while not program.is_settled:
            program()
        self.uses_team = program.replay is not None and program.replay.uses_team
        self.act = program.replay or self._act  # Nobody else holds the policy, so it needs no guards.
        for name, part in policy.initial_state(envs.size).items():
            self._state[name].copy_(part)

    @torch.no_grad()
    def _act(self) -> None:
        step, actions = self._step, self._envs.spec.actions
        for previous, last in zip(actions.unnest(step.previous_action), self._action, strict=True):
            previous.copy_(last).masked_fill_(step.first.view(-1, *[1] * (last.dim() - 1)), 0)
        step.previous_reward.copy_(self._reward).masked_fill_(step.first, 0)
        action, state, extras = self._policy.act(step, self._state, self._explore)
        for target, leaf in zip(self._action, actions.unnest(action), strict=True):
            target.copy_(leaf)
        for name, part in state.items():
            self._state[name].copy_(part)
        for name, extra in extras.items():
            if name not in self._extras:
                self._extras[name] = torch.empty_like(extra)
            self._extras[name].copy_(extra)


def _transpose_weights_in_memory(policy: Policy) -> None:
    """Lay weights out as a native product reads them, which it would otherwise do at every step."""
    for layer in policy.modules():
        if type(layer) is torch.nn.Linear and isinstance(layer.weight, torch.nn.Parameter):
            layer.weight.data = layer.weight.data.T.contiguous().T
