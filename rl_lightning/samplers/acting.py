"""A policy at work on a group of envs."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.compiler.thread_pool import thread_pool
from rl_lightning.core import devices
from rl_lightning.core.actions import blank_actions
from rl_lightning.core.policy import Policy, State, Step
from rl_lightning.core.spaces import Layout
from rl_lightning.core.threads import one_thread, repays_threads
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
        inputs = sum(leaf.size for leaf in envs.observation)
        self.repays_threads = repays_threads(policy.parameters(), envs.size, inputs)
        self._uploads: list[devices.HostToDevice] = []
        self._downloads = downloads = devices.DeviceToHost(device)
        self.noise = np.zeros(policy.draw_noise(np.random.default_rng(0), envs.size).shape, np.float32)
        self.place = np.zeros(envs.size, np.float32)

        def given(array: np.ndarray) -> Tensor:
            self._uploads.append(devices.HostToDevice(array, device))
            return self._uploads[-1].tensor

        blanks = (blank_actions(envs.spec.actions, envs.size) for _ in range(2))
        action, previous_action = ([torch.from_numpy(leaf).to(device) for leaf in each] for each in blanks)
        self._state = {name: part.to(device) for name, part in policy.initial_state(envs.size).items()}
        step = Step(
            envs.spec.observations.nest([given(leaf) for leaf in envs.observation]),
            envs.spec.actions.nest(previous_action),
            torch.zeros(envs.size, dtype=torch.float32, device=device),
            *map(given, (envs.first, envs.action_mask, self.noise, self.place)),
        )
        if compiled and device.type == "cpu":
            _transpose_weights_in_memory(policy)
        extras: dict[str, Tensor] = {}
        reward, layout = given(envs.reward), envs.spec.actions
        act = functools.partial(_act, policy, explore, layout, step, reward, self._state, action, extras)
        self._program = CompiledProgram(act, compiled=compiled, device=device)
        self._program()  # A rehearsal, to learn which extras there are.
        self.act: Callable[[], None] = self._program if devices.shares_memory(device) else self._act_on_device
        self.forget()

        self.action = [downloads.add(leaf) for leaf in action]
        self.previous_action = [downloads.add(leaf) for leaf in previous_action]
        self.previous_reward = downloads.add(step.previous_reward)
        self.state = {name: downloads.add(part) for name, part in self._state.items()}
        self.extras = {name: downloads.add(extra) for name, extra in extras.items()}
        downloads.fetch()

    def threads(self) -> AbstractContextManager[None]:
        """Those that steps repay, out of this thread's."""
        executable = self._program.executable
        if executable is not None and executable.uses_thread_pool:
            return thread_pool(torch.get_num_threads())
        return nullcontext() if self.repays_threads or torch.get_num_threads() == 1 else one_thread()

    def forget(self) -> None:
        for name, part in self._policy.initial_state(self._envs.size).items():
            self._state[name].copy_(part)

    @torch.no_grad()
    def assess(self) -> dict[str, Tensor]:
        """`Policy.assess`, once the envs have stepped. On the CPU only."""
        leaves = [torch.from_numpy(leaf) for leaf in self._envs.next_observation]
        return self._policy.assess(self._state, self._envs.spec.observations.nest(leaves))

    def _act_on_device(self) -> None:
        for upload_buffer in self._uploads:
            upload_buffer.send()
        self._program()
        self._downloads.fetch()


@torch.no_grad()
def _act(
    policy: Policy,
    explore: bool,
    layout: Layout,
    step: Step,
    reward: Tensor,
    state: State,
    action: list[Tensor],
    extras: dict[str, Tensor],
) -> None:
    """It is no method, so that the envs and their changing arrays are out of its reach, and its guards'."""
    for previous, last in zip(layout.unnest(step.previous_action), action, strict=True):
        previous.copy_(last).masked_fill_(step.first.view(-1, *[1] * (last.dim() - 1)), 0)
    step.previous_reward.copy_(reward)
    if not policy.outlives_episodes:
        step.previous_reward.masked_fill_(step.first, 0)
    chosen, next_state, latest = policy.act(step, state, explore)
    for target, leaf in zip(action, layout.unnest(chosen), strict=True):
        target.copy_(leaf)
    for name, part in next_state.items():
        state[name].copy_(part)
    for name, extra in latest.items():
        if name not in extras:
            extras[name] = torch.empty_like(extra, memory_format=torch.contiguous_format)
        extras[name].copy_(extra)


def _transpose_weights_in_memory(policy: Policy) -> None:
    """Lay weights out as a native product reads them, which it would otherwise do at every step."""
    for layer in policy.modules():
        if type(layer) is torch.nn.Linear and isinstance(layer.weight, torch.nn.Parameter):
            layer.weight.data = layer.weight.data.T.contiguous().T
