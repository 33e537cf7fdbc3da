"""Collecting from envs on tensors, in the learner's own process."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rl_lightning.compiler.guards import disturb
from rl_lightning.core.contracts import Statistics
from rl_lightning.core.policy import Policy
from rl_lightning.envs.calls import EnvCall
from rl_lightning.envs.tensors.env import bare_tensor_env
from rl_lightning.envs.tensors.pure import PureBatch
from rl_lightning.envs.tensors.simulators import Simulator
from rl_lightning.samplers.base import SamplerConfig
from rl_lightning.samplers.serial import SerialSampler
from rl_lightning.samplers.tensor_collector import TensorCollector


class TensorSampler(SerialSampler):
    """A block is NumPy's view of the collector's tensors on the CPU, and those tensors on other devices.

    What has happened in the envs comes from `take_statistics`, which may wait for the device.
    """

    def __init__(self, config: SamplerConfig) -> None:
        super().__init__(config)
        self._env: Any = None
        self._calls = itertools.count()

    def start(self, policy: Policy) -> None:
        config = self._config
        acting_copy = self._copy(policy)
        self._env = env = config.maker.make(config.num_envs)
        if not isinstance(env, Simulator):
            env = PureBatch(bare_tensor_env(env), config.num_envs, config.device, config.rollout_steps)  # type: ignore[arg-type]
        self._tensors = TensorCollector(config, env, acting_copy)
        self.take_statistics = self._tensors.take_statistics
        self.raise_faults = env.faults.raise_first
        self._is_fresh = bool(config.max_decorrelation_steps)
        is_on_host = config.device.type == "cpu"
        self._block = {key: rows.numpy() if is_on_host else rows for key, rows in self._tensors.block.items()}  # type: ignore[misc]

    def call(self, call: EnvCall) -> None:
        if isinstance(envs := self._tensors.envs, Simulator):
            call.apply_once(envs, next(self._calls))
        else:
            call.apply(envs.env)
        disturb()

    def request(self) -> None:
        if self._is_fresh:
            self._tensors.decorrelate()
            self._is_fresh = False
        started = time.perf_counter()
        cut_envs = self._tensors.collect()
        self._statistics = Statistics(sampling_seconds=time.perf_counter() - started, cut_envs=cut_envs)

    def state(self) -> dict[str, Tensor]:
        return {name: part.to("cpu", copy=True) for name, part in self._tensors.state().items()}

    def restore(self, stored: Mapping[str, Tensor]) -> bool:
        """Returns whether the state was that of such envs, and so has been taken."""
        own = self._tensors.state()
        if {name: each.shape for name, each in own.items()} != {
            name: each.shape for name, each in stored.items()
        }:
            return False
        for name, part in own.items():
            part.copy_(stored[name].to(part.dtype))
        self._is_fresh = False
        return True

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
