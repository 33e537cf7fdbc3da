"""A policy at work on a group of envs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from rl_lightning.compiler.program import CompiledProgram
from rl_lightning.compiler.thread_pool import thread_pool
from rl_lightning.core import devices
from rl_lightning.core.actions import blank_actions
from rl_lightning.core.policy import Policy, Step
from rl_lightning.core.specs import Spec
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
        self._uploads: list[devices.HostToDevice] = []
        self._downloads = downloads = devices.DeviceToHost(device)
        self.noise = np.zeros(policy.draw_noise(np.random.default_rng(0), envs.size).shape, np.float32)
        self.place = np.zeros(envs.size, np.float32)

        def given(array: np.ndarray) -> Tensor:
            self._uploads.append(devices.HostToDevice(array, device))
            return self._uploads[-1].tensor

        observation = [given(leaf) for leaf in envs.observation]
        reward, first, mask, noise, place = map(
            given, (envs.reward, envs.first, envs.action_mask, self.noise, self.place)
        )
        self._tensors = tensors = ActingTensors(
            policy, envs.spec, observation, reward, first, mask, noise, place, explore, compiled
        )
        self.repays_threads, self.forget = tensors.repays_threads, tensors.forget
        self._program = CompiledProgram(tensors.act, compiled=compiled, device=device)
        self._program()  # A rehearsal, to learn which extras there are.
        self.act: Callable[[], None] = self._program if devices.shares_memory(device) else self._act_on_device
        self.forget()

        self.action = [downloads.add(leaf) for leaf in tensors.action]
        self.previous_action = [downloads.add(leaf) for leaf in tensors.previous_action]
        self.previous_reward = downloads.add(tensors.step.previous_reward)
        self.state = {name: downloads.add(part) for name, part in tensors.state.items()}
        self.extras = {name: downloads.add(extra) for name, extra in tensors.extras.items()}
        downloads.fetch()

    def threads(self) -> AbstractContextManager[None]:
        return threads_for_acting(self._program, self._tensors)

    @torch.no_grad()
    def assess(self) -> dict[str, Tensor]:
        """`Policy.assess`, once the envs have stepped. On the CPU only."""
        leaves = [torch.from_numpy(leaf) for leaf in self._envs.next_observation]
        return self._policy.assess(self._tensors.state, self._envs.spec.observations.nest(leaves))

    def _act_on_device(self) -> None:
        for upload_buffer in self._uploads:
            upload_buffer.send()
        self._program()
        self._downloads.fetch()


class ActingTensors:
    """A policy's step, on tensors that stay in place. No env is within its reach, or its guards'."""

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        observation: list[Tensor],
        reward: Tensor,
        first: Tensor,
        mask: Tensor,
        noise: Tensor,
        place: Tensor,
        explore: bool,
        compiled: bool,
    ) -> None:
        self._policy, self._layout, self._reward, self._explores = policy, spec.actions, reward, explore
        size, device = len(reward), reward.device
        inputs = sum(leaf.numel() for leaf in observation)
        self.repays_threads = repays_threads(policy.parameters(), size, inputs)
        self.action, self.previous_action = (
            [torch.from_numpy(leaf).to(device) for leaf in blank_actions(spec.actions, size)]
            for _ in range(2)
        )
        self.state = {name: part.to(device) for name, part in policy.initial_state(size).items()}
        self.extras: dict[str, Tensor] = {}
        past = spec.actions.nest(self.previous_action), torch.zeros_like(reward)
        self.step = Step(spec.observations.nest(observation), *past, first, mask, noise, place)
        if compiled and device.type == "cpu":
            _transpose_weights_in_memory(policy)

    @torch.no_grad()
    def act(self) -> None:
        step = self.step
        for previous, last in zip(self.previous_action, self.action, strict=True):
            previous.copy_(last).masked_fill_(step.first.view(-1, *[1] * (last.dim() - 1)), 0)
        step.previous_reward.copy_(self._reward)
        if not self._policy.outlives_episodes:
            step.previous_reward.masked_fill_(step.first, 0)
        chosen, next_state, latest = self._policy.act(step, self.state, self._explores)
        for target, leaf in zip(self.action, self._layout.unnest(chosen), strict=True):
            target.copy_(leaf)
        for name, part in next_state.items():
            self.state[name].copy_(part)
        for name, extra in latest.items():
            if name not in self.extras:
                self.extras[name] = torch.empty_like(extra, memory_format=torch.contiguous_format)
            self.extras[name].copy_(extra)

    def forget(self) -> None:
        for name, part in self._policy.initial_state(len(self._reward)).items():
            self.state[name].copy_(part)


def threads_for_acting(program: CompiledProgram, tensors: ActingTensors) -> AbstractContextManager[None]:
    """Those that steps repay, out of this thread's."""
    if program.executable is not None and program.executable.uses_thread_pool:
        return thread_pool(torch.get_num_threads())
    return nullcontext() if tensors.repays_threads or torch.get_num_threads() == 1 else one_thread()


def _transpose_weights_in_memory(policy: Policy) -> None:
    """Lay weights out as a native product reads them, which it would otherwise do at every step."""
    for layer in policy.modules():
        if type(layer) is torch.nn.Linear and isinstance(layer.weight, torch.nn.Parameter):
            layer.weight.data = layer.weight.data.T.contiguous().T
