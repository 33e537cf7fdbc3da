"""The DataModule for online algorithms."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

from rl_lightning.callbacks.evaluation import Evaluation
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import Learner, RunPlan, Statistics
from rl_lightning.core.notices import logger
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.seeding import Stream, derive_seed, fresh_seed, seeded_globals
from rl_lightning.datamodules.budget import Budget, settle_budget
from rl_lightning.datamodules.replay_plan import ReplayArguments, ReplayPlan
from rl_lightning.datamodules.replay_stream import ReplayStream
from rl_lightning.datamodules.rollouts import Rollouts
from rl_lightning.datamodules.workers import count_workers
from rl_lightning.envs.goals import GoalRules, require_goals
from rl_lightning.envs.making import EnvFacts, EnvLike, EnvMaker, is_plain_id
from rl_lightning.fitting.flags import callbacks_of
from rl_lightning.fitting.lightning import pl
from rl_lightning.samplers.affinity import check_affinity, usable_cpus
from rl_lightning.samplers.contract import Job, Sampler
from rl_lightning.samplers.parallel import Found, ParallelSampler, UnpicklableError, probe_in_worker
from rl_lightning.samplers.probing import find_stacks, may_hold_stacks
from rl_lightning.samplers.serial import SerialSampler


class SamplerDataModule(pl.LightningDataModule):
    """Where experience comes from, and how much of it. None means the module's recommended value.

    Args:
        env: a Gymnasium id, a class, a factory or its import path, of a single or a vector env.
        env_kwargs: arguments for making it.
        num_envs: envs per rank.
        rollout_steps: steps of each env per collection.
        total_steps: the budget in env steps, over all ranks. The Trainer's limits may end the run sooner.
        steps_per_epoch: env steps between evaluations and snapshots. None is 10,000, or 1% of a longer run.
        seed: of the envs, the weights and the learner. None follows `seed_everything`.
        sampler: "serial" collects in this process, "parallel" in workers, and "auto" picks.
        num_workers: worker processes per rank. 0 is serial.
        affinity: where workers are pinned: "auto", a list of CPUs, or None for nowhere.
        max_decorrelation_steps: each env first takes up to this many steps, which are not counted.
        wait_reset: an env whose episode ends idles until the collection is over.
        worker_timeout: the seconds without progress after which a worker counts as hung. None waits forever.
        replay_capacity: the most transitions kept, per rank.
        warmup_steps: env steps of random actions before learning starts, over all ranks.
        replay_ratio: samples trained on per sample collected after the warm-up.
        prioritized: draw samples by their TD error, and weigh their losses to make up for it.
        priority_alpha: the exponent of priorities. 0 is uniform.
        priority_beta: how fully the weights make up for priorities, from 0 to 1. A number or a schedule.
        hindsight: the share of samples whose goal is replaced by one reached later. True is 0.8.
    """

    def __init__(
        self,
        env: EnvLike | None = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        num_envs: Count | None = None,
        rollout_steps: Count | None = None,
        total_steps: Count | None = None,
        steps_per_epoch: Count | None = None,
        seed: int | None = None,
        sampler: str = "auto",
        num_workers: Count | None = None,
        affinity: list[int] | str | None = "auto",
        max_decorrelation_steps: Count | None = None,
        wait_reset: bool = False,
        worker_timeout: float | None = 60.0,
        replay_capacity: Count | None = None,
        warmup_steps: Count | None = None,
        replay_ratio: float | None = None,
        prioritized: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: ScheduleLike | None = None,
        hindsight: bool | float | None = None,
    ) -> None:
        super().__init__()
        EnvMaker("" if env is None else env, env_kwargs)  # Refuses a wrong type now, not at `fit`.
        self.env = env
        self.env_kwargs = env_kwargs
        self.num_envs = checks.optional_count("num_envs", num_envs)
        self.rollout_steps = checks.optional_count("rollout_steps", rollout_steps)
        self.total_steps = checks.optional_count("total_steps", total_steps)
        self.steps_per_epoch = checks.optional_count("steps_per_epoch", steps_per_epoch)
        self.seed = checks.optional_count("seed", seed, 0)
        self.sampler = checks.choice("sampler", sampler or "auto", ["auto", "serial", "parallel"])
        self.num_workers = checks.optional_count("num_workers", num_workers, 0)
        self.affinity = check_affinity(affinity)
        self.max_decorrelation_steps = checks.optional_count(
            "max_decorrelation_steps", max_decorrelation_steps, 0
        )
        self.wait_reset = checks.flag("wait_reset", wait_reset or False)
        self.worker_timeout = checks.optional_positive("worker_timeout", worker_timeout)
        self.replay_arguments = ReplayArguments(
            replay_capacity, warmup_steps, replay_ratio, prioritized, priority_alpha, priority_beta, hindsight
        )
        if self.sampler == "serial" and self.num_workers:
            raise ValueError(
                f"sampler='serial' has no workers, but num_workers={num_workers}. Drop one of them."
            )
        self._asks_for_workers = bool(
            self.num_workers or (self.sampler == "parallel" and num_workers is None)
        )
        if self._asks_for_workers and os.name != "posix":
            raise ValueError("Workers need Linux or macOS. Use sampler='serial', or WSL.")
        self._rollouts: Rollouts | None = None
        self._own_evaluation: Evaluation | None = None
        self._replay_plan: ReplayPlan | None = None
        self._goal_rules: GoalRules | None = None

    def setup(self, stage: str) -> None:
        trainer, learner = self._parties()
        needs = learner.data_needs()
        self.maker = self._choose_env(learner, needs.env)
        seed = trainer.strategy.broadcast(fresh_seed() if self.seed is None else self.seed)
        facts = self._probe(functools.partial(self.maker.probe, self.num_envs or needs.num_envs), seed)
        num_envs = self.num_envs or facts.width or needs.num_envs
        rollout_steps = self.rollout_steps or needs.rollout_steps
        budget = Budget(None, 1, None)
        self._replay_plan = replay = None
        if stage == "fit":
            steps = num_envs * rollout_steps * trainer.world_size
            if needs.replay is None:
                self.replay_arguments.refuse_for(learner)
            else:
                self._replay_plan = replay = ReplayPlan(
                    self.replay_arguments, needs.replay, steps, trainer.world_size
                )
                steps *= replay.rounds
            budget = settle_budget(trainer, self.total_steps, self.steps_per_epoch, needs.total_steps, steps)
        elif not any(isinstance(callback, Evaluation) for callback in callbacks_of(trainer)):
            self._own_evaluation = Evaluation()
            callbacks_of(trainer).append(self._own_evaluation)
        self.plan = RunPlan(
            spec=facts.spec,
            seed=seed,
            seed_is_chosen=self.seed is not None,
            num_envs=num_envs,
            rollout_steps=rollout_steps,
            **budget._asdict(),
            task=self.maker.task(),
            frames_per_step=facts.frames_per_step,
            replay_ratio=replay.ratio if replay else 0.0,
            warmup_steps=replay.warmup_steps if replay and not trainer.fast_dev_run else 0,
        )
        if stage == "fit":
            self._plan_sampling(facts, trainer.num_devices)
        learner.bind(self)
        if replay is not None:
            self._reserve(replay)

    def train_dataloader(self) -> Rollouts:
        trainer, learner = self._parties()
        if self._rollouts is None:
            # A collection has at least one real step per env in two. Resuming may use up an epoch's worth,
            # and Lightning warns about a length below its logging interval.
            most = 4 * math.ceil(self.plan.steps_per_epoch / self.plan.num_envs) + trainer.log_every_n_steps
            if self._replay_plan is None:
                self._rollouts = Rollouts(learner, self._start_sampler, self.plan.steps_per_epoch, most)
            else:
                self._rollouts = ReplayStream(
                    learner, self._start_sampler, most, self.plan, self._replay_plan, trainer.global_rank
                )
        return self._rollouts

    def val_dataloader(self) -> range:
        return range(1)  # One empty step, after which `Evaluation` plays.

    def test_dataloader(self) -> range:
        return range(1)

    def take_statistics(self) -> Statistics:
        return self.train_dataloader().take_statistics()

    def teardown(self, stage: str) -> None:
        rollouts, self._rollouts = self._rollouts, None
        if self._own_evaluation is not None:
            callbacks_of(self._parties()[0]).remove(self._own_evaluation)
            self._own_evaluation = None
        rules, self._goal_rules, self._replay_plan = self._goal_rules, None, None
        for resource in (rollouts, rules):
            if resource is not None:
                resource.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")  # Lightning does not call it after an error or an interrupt.

    def _parties(self) -> tuple[Any, Learner]:
        if self.trainer is None:
            raise RuntimeError("A SamplerDataModule works only inside trainer.fit, validate or test.")
        learner = self.trainer.lightning_module
        if not isinstance(learner, Learner):
            raise TypeError(
                f"SamplerDataModule needs a module of rl_lightning, not a {type(learner).__name__}."
            )
        return self.trainer, learner

    def _choose_env(self, learner: Learner, default: str) -> EnvMaker:
        if self.env is not None:
            return EnvMaker(self.env, self.env_kwargs)
        task = learner.task
        if task is None and not learner.env_steps:
            return EnvMaker(default, self.env_kwargs)
        if task is None or not is_plain_id(task["env"]):
            raise ValueError(
                "The module was trained on an env that a checkpoint cannot name. Pass it as env."
            )
        return EnvMaker(task["env"], {**task["kwargs"], **(self.env_kwargs or {})})

    def _probe(self, probe: Callable[[], Found], seed: int) -> Found:
        if self._asks_for_workers and not self.maker.is_stock_or_unknown_id():
            return probe_in_worker(probe, self.worker_timeout)
        with seeded_globals(seed):
            return probe()

    def _reserve(self, replay: ReplayPlan) -> None:
        (trainer, learner), plan = self._parties(), self.plan
        goal_seed, stack_seed = (derive_seed(plan.seed, Stream.PROBE, trainer.global_rank, n) for n in (0, 1))
        if self.replay_arguments.hindsight:
            require_goals(plan.spec)
            with seeded_globals(goal_seed):
                self._goal_rules = GoalRules(self.maker, goal_seed)
        stacks = {}
        if may_hold_stacks(plan.spec):
            stacks = self._probe(functools.partial(find_stacks, self.maker, stack_seed), stack_seed)
        replay.reserve(
            plan.spec,
            learner.acting_policy(),
            num_envs=plan.num_envs,
            horizon=plan.horizon,
            stacks=stacks,
            judge=self._goal_rules,
            ranks_per_machine=trainer.num_devices,
        )

    def _plan_sampling(self, facts: EnvFacts, ranks_per_machine: int) -> None:
        if (self.wait_reset or self.max_decorrelation_steps) and not facts.steps_singly:
            raise ValueError(
                "wait_reset and max_decorrelation_steps need envs that can be stepped one by one, which "
                "those of a vector env cannot. Pass a single env."
            )
        cpus = len(usable_cpus(self.affinity)) // ranks_per_machine
        self._workers = count_workers(self.sampler, self.num_workers, self.plan, facts, cpus)
        self._unit = facts.unit

    def _start_sampler(self) -> Sampler:
        trainer, learner = self._parties()
        job = Job(
            maker=self.maker,
            num_envs=self.plan.num_envs,
            rollout_steps=self.plan.rollout_steps,
            # With the step count, a resumed run does not play its first episodes again.
            seed=derive_seed(self.plan.seed, Stream.SAMPLER, trainer.global_rank, learner.env_steps),
            max_decorrelation_steps=self.max_decorrelation_steps or 0,
            wait_reset=self.wait_reset,
            compiled=learner.compiles,
            for_replay=self._replay_plan is not None,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
        )
        sampler: Sampler
        if self._workers:
            sampler = ParallelSampler(job, self._workers, self.affinity, self.worker_timeout, self._unit)
            try:
                sampler.start(learner.acting_policy())
                return sampler
            except UnpicklableError as error:
                if self._asks_for_workers:
                    raise
                logger.warning(f"Sampling without workers. {error}")
        sampler = SerialSampler(job)
        sampler.start(learner.acting_policy())
        return sampler
