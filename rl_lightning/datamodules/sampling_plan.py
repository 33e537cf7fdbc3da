"""Settles at setup which sampler a rank gets and where its processes run, and starts it later."""

import dataclasses
import functools
from contextlib import ExitStack

import torch

from rl_lightning.core.contracts import RunPlan
from rl_lightning.core.devices import CPU, with_index
from rl_lightning.core.log import logger
from rl_lightning.core.policy import Policy
from rl_lightning.core.seeding import seeded_device
from rl_lightning.datamodules.sampling_arguments import SERVED, SamplingArguments
from rl_lightning.envs.maker import EnvFacts
from rl_lightning.samplers import ray_cluster
from rl_lightning.samplers.base import SamplerConfig, SamplerLike
from rl_lightning.samplers.batched import BatchedCollector
from rl_lightning.samplers.custom import CustomSamplerRunner, sampler_factory
from rl_lightning.samplers.on_tensors import TensorSampler
from rl_lightning.samplers.parallel import ParallelSampler
from rl_lightning.samplers.placement.claims import CpuClaims
from rl_lightning.samplers.placement.codes import AffinityCode, check_affinity
from rl_lightning.samplers.placement.machine import Machine, this_machine
from rl_lightning.samplers.placement.plan import Placement, share_of
from rl_lightning.samplers.process import UnpicklableError
from rl_lightning.samplers.ray_sampler import RaySampler
from rl_lightning.samplers.serial import SerialSampler
from rl_lightning.training.lightning_package import pl
from rl_lightning.training.updates.ranks import Ranks


class SamplingPlan:
    """Every rank makes one, together, and must `close` it."""

    def __init__(self, given: SamplingArguments, is_async: bool) -> None:
        self._given = given
        self._affinity = check_affinity(given.affinity)
        self._is_async = is_async
        self._resources = ExitStack()
        self.close = self._resources.close
        self.kind = given.kind(is_async)
        self.on_tensors = False
        """Whether the envs step together in this process, as tensors on `device`."""
        self.device = given.device() or CPU
        self._has_server = is_async and self.kind in SERVED
        if self.kind == "ray":
            ray_cluster.require_ray()

    def default_envs(self, recommended: int, unit: int = 1) -> int:
        """Each of two halves needs one."""
        return max(recommended, 2 * unit) if self.kind == "alternating" else recommended

    @property
    def is_in_process(self) -> bool:
        return self.kind in ("auto", "serial") and not self._given.is_users_own

    def follow_env(self, facts: EnvFacts, num_envs: int, learner_device: torch.device) -> None:
        """Settle where the policy acts."""
        tensors, asked = facts.tensors, self._given.device()
        self.on_tensors = tensors is not None and self.is_in_process
        if tensors is not None and tensors.is_simulator:
            self._require_suits_simulator(facts, num_envs)
            self.device = tensors.device
        elif self.kind in SERVED or (self.on_tensors and learner_device.type == "cuda"):
            self.device = asked or learner_device
        elif asked is not None and not self.on_tensors:
            raise self._given.refuse_device()

    def _require_suits_simulator(self, facts: EnvFacts, num_envs: int) -> None:
        if not self.on_tensors or self._given.sampler_device is not None:
            raise ValueError(
                "A simulator steps all its envs at once, in the learner's process and on its own device. "
                "Leave out sampler, num_workers, worker_restarts, sampler_device and AsyncThrottle."
            )
        if num_envs != facts.width:
            raise ValueError(
                f"num_envs={num_envs}, but the simulator has {facts.width} envs, and is made only once. "
                "Leave it out, put it in env_kwargs, or give the function that makes it such a parameter."
            )

    def settle(self, trainer: pl.Trainer, plan: RunPlan, facts: EnvFacts) -> None:
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        machines = ranks.gather(this_machine())
        self._plan, self._facts, self._learner_device = plan, facts, trainer.strategy.root_device
        if isinstance(self._affinity, AffinityCode):
            self.placement = self._follow_code(self._affinity, trainer, machines[ranks.rank])
        else:
            self.placement = self._place(machines, ranks.rank)
        self._require_device()
        lines = ranks.gather(self._describe())
        if trainer.is_global_zero and (self.workers or self.placement.learner or ranks.size > 1):
            names = [f"Rank {rank}: " * (ranks.size > 1) for rank in range(ranks.size)]
            logger.info("\n".join(name + line for name, line in zip(names, lines, strict=True)))

    def start(self, config: SamplerConfig, policy: Policy, env_steps: int) -> SamplerLike:
        sampler = self._make(config, env_steps)
        try:
            sampler.start(policy)
        except UnpicklableError as error:
            if self.kind != "auto":
                raise
            logger.warning(f"Sampling without workers. {error}")
            sampler = SerialSampler(config)
            sampler.start(policy)
        self._resources.callback(sampler.close)
        self._resources.enter_context(self.placement.applied())  # Only now, or Ray would inherit it.
        return sampler

    def _make(self, config: SamplerConfig, env_steps: int) -> SamplerLike:
        if self._given.is_users_own:
            return CustomSamplerRunner(
                config, sampler_factory(self._given.sampler)(), self._plan.spec, env_steps
            )
        cpus, tolerance = self.placement.workers, self._given.tolerance(self.workers)
        if self.on_tensors:
            return TensorSampler(config)
        if not self.workers:
            return SerialSampler(config)
        if self.kind == "ray":
            return RaySampler(config, self._ray, self.workers, tolerance)
        if self.kind not in SERVED:
            return ParallelSampler(
                config, cpus, tolerance, balances=self._affinity == "auto" and not config.ahead
            )
        serve = functools.partial(
            BatchedCollector, cpus=cpus, tolerance=tolerance, alternates=self.kind == "alternating"
        )
        if not self._has_server:
            if with_index(config.device) != with_index(self._learner_device):  # The learner seeds its own.
                self._resources.enter_context(seeded_device(config.seed, config.device))
            return SerialSampler(config, serve)
        # The server restarts its own workers, so an error that reaches us is past their limit.
        return ParallelSampler(
            config, [self.placement.server], dataclasses.replace(tolerance, only_lost=True), serve
        )

    def _count(self, room: int) -> int:
        kind = "serial" if self.on_tensors else self.kind
        self.workers = self._given.count_workers(kind, self._plan, self._facts, room)
        return self.workers

    def _place(self, machines: list[Machine], rank: int) -> Placement:
        affinity = self._affinity
        share = share_of(
            machines, rank, affinity if isinstance(affinity, list) else None, affinity is not None
        )
        if self.kind == "ray":
            most = self._given.num_workers or share.room(self._is_async)
            self._ray, cpus = self._resources.enter_context(ray_cluster.cluster(most, len(machines)))
            self._count(cpus)
            return Placement(None, [], threads=share.busy)
        alternates = self.kind == "alternating"
        # Cores for what runs while the workers do.
        kept = self._is_async + self._has_server or int(alternates)
        self._count(share.room(kept) * (1 + alternates))
        claims = CpuClaims()
        self._resources.callback(claims.release)
        return share.place(claims, self.workers, kept, self._is_async, self._has_server)

    def _follow_code(self, code: AffinityCode, trainer: pl.Trainer, machine: Machine) -> Placement:
        self._require_agreement(code, trainer)
        if code.sampler_gpus:
            self.device = torch.device("cuda", code.sampler_gpus[trainer.local_rank % len(code.sampler_gpus)])
        placement = code.place(machine, trainer.local_rank, trainer.num_devices)
        slots = placement.workers
        if self._count(len(slots)) > len(slots):
            raise code.refuse(f"has room for {len(slots)} workers, but num_workers={self.workers}")
        if code.alternates:
            slots = [*slots[: (self.workers + 1) // 2], *slots[len(slots) // 2 :]]
        return placement._replace(
            workers=slots[: self.workers], server=placement.server if self._has_server else None
        )

    def _require_agreement(self, code: AffinityCode, trainer: pl.Trainer) -> None:
        """A code only places processes. The command line turns one into the arguments that it implies."""
        gpus = trainer.device_ids if trainer.strategy.root_device.type == "cuda" else []
        if code.gpus != gpus:
            wanted = f"accelerator='gpu', devices={code.gpus}" if code.gpus else "accelerator='cpu'"
            raise code.refuse(f"has the GPUs {code.gpus}, but the Trainer has {gpus}. Pass it {wanted}")
        if code.ranks not in (None, trainer.num_devices):
            raise code.refuse(
                f"has {code.ranks} ranks (gpr), but the Trainer has devices={trainer.num_devices}"
            )
        if code.is_async != self._is_async:
            raise code.refuse("and the callbacks disagree. Use 1ass and AsyncThrottle() together, or neither")
        if code.alternates != (self.kind == "alternating"):
            raise code.refuse(
                "and the sampler disagree. Use 1alt and sampler='alternating' together, or neither"
            )
        if code.sampler_gpus and (self.kind not in SERVED or self._given.sampler_device is not None):
            raise code.refuse(
                "has a GPU for sampling. Use sampler='batched' or 'alternating', with no sampler_device"
            )
        if self.kind == "ray":
            raise code.refuse(
                "places workers on this machine, but with sampler='ray' the cluster places them"
            )

    def _require_device(self) -> None:
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(
                f"The policy cannot act on {self.device} ({error}). Set sampler_device to one that is there."
            ) from None

    def _describe(self) -> str:
        kind = "serial" if not self.workers else "parallel" if self.kind == "auto" else self.kind
        words = f"{'asynchronous ' * self._is_async}{kind} sampler".capitalize()
        if self.workers:
            words += f" with {self.workers} worker{'s' * (self.workers > 1)}, acting on {self.device}"
        return f"{words}. CPUs: {self.placement}."
