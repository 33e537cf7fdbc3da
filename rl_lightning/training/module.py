"""What every algorithm shares: building from a spec, counting, updating, predicting and being stored."""

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core import checks, recipes
from rl_lightning.core.contracts import DataNeeds, Source
from rl_lightning.core.policy import Policy
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.seeding import Stream, derive_seed, seeded_globals
from rl_lightning.core.settings import BUILT, SET_UP, TRAINING, RemembersSettings, Stage
from rl_lightning.core.specs import Spec
from rl_lightning.nn.encoders import is_image
from rl_lightning.nn.normalizers import RewardNormalizer
from rl_lightning.nn.observations import EncoderFactory, ObservationEncoder
from rl_lightning.nn.policies.predict import PredictState, predict
from rl_lightning.training import records
from rl_lightning.training.addon import Addon
from rl_lightning.training.compiling import (
    decide_on_compiling,
    period_of_replay,
    threads_for_step,
    threads_for_updates,
)
from rl_lightning.training.lightning import flags, lifecycle
from rl_lightning.training.lightning.checkpoints import CheckpointSource
from rl_lightning.training.lightning.package import pl
from rl_lightning.training.limits import require_room_for_minibatches, weights_that_fit
from rl_lightning.training.optimization import Optimization
from rl_lightning.training.replay_loop import ReplayLoop
from rl_lightning.training.saved_encoder import EncoderLike, SavedEncoder, find_encoder
from rl_lightning.training.updates.ranks import Ranks
from rl_lightning.training.updates.terms import joint_means
from rl_lightning.training.updates.update import Losses, Update


class RLModule(RemembersSettings, pl.LightningModule):
    """An algorithm defines `data_needs`, `build_networks` (which sets `self.policy`), `make_updates` and
    `learn`.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        max_grad_norm: the limit on the gradient's norm, or None.
        optimizer: any torch optimiser, by class or by name.
        optimizer_kwargs: its arguments, other than the learning rate.
        encoder: makes the network that reads observations, from the observation space. Or a checkpoint's
            path, for its encoder, frozen; or `{"path": PATH, "frozen": False}` to tune that.
        addons: parts that change the batch or add losses.
        compiled: run the update and the policy as native code. "auto" does so if the run repays it.
        gamma: the discount.
        hidden_sizes: the layers of the module's MLPs. None is the module's own choice.
        normalize_observations: standardise Box observations, other than bytes, by running statistics.
        normalize_rewards: divide rewards by the running spread of the discounted return.
    """

    policy: Policy
    learning_rate: Any
    _hparams_initial: dict[str, Any]
    default_eps = 1e-8
    """That of Adam and RMSprop, unless `optimizer_kwargs` gives one."""
    _source: Source | None
    _seed_to_restore: int | None = None
    _replay_loop: ReplayLoop | None

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        max_grad_norm: float | None = None,
        optimizer: recipes.FactoryLike = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        encoder: EncoderLike | None = None,
        addons: Sequence[Addon] = (),
        compiled: bool | str = "auto",
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        rate = self.changeable("learning_rate", learning_rate, _schedule_as_given)
        self.optimization = Optimization(optimizer, optimizer_kwargs, rate, self.default_eps)
        self.make_readable("learning_rate", rate)
        self.gamma = self.changeable("gamma", gamma, checks.number, 0, 1)
        self.hidden_sizes = self.changeable("hidden_sizes", hidden_sizes, checks.optional_sizes, until=BUILT)
        self.normalize_observations = self.changeable(
            "normalize_observations", normalize_observations, checks.flag, until=BUILT
        )
        self.reward_normalizer = (
            RewardNormalizer() if checks.flag("normalize_rewards", normalize_rewards) else None
        )
        self.encoder_factory = find_encoder(encoder, load)
        self.max_grad_norm = self.changeable("max_grad_norm", max_grad_norm, checks.optional_positive)
        self.compiled: Any = self.changeable(
            "compiled", compiled, checks.choice, ["auto", True, False], until=TRAINING
        )
        if not (isinstance(addons, Sequence) and all(isinstance(addon, Addon) for addon in addons)):
            raise TypeError(f"addons must be a list of instances of rl_lightning.Addon, not {addons!r}.")
        self.addons: Any = nn.ModuleList(addons)
        self.env_steps = 0
        """Environment steps so far, over all ranks."""
        self.updates = 0
        """Minibatch updates so far. A step that ranks share counts once."""
        self.spec: Spec | None = None
        self.evaluation_seed: int | None = None
        """Stays with the module, so that a checkpoint reproduces its score."""
        self.task: dict[str, Any] | None = None
        self.saw_masks = False
        """Whether an env has given action masks, which an exported policy must then be given too."""
        self.step_metrics: dict[str, float] = {}
        """What the latest `training_step` has to log."""
        self.ranks = Ranks()
        self.release()
        # A name is stored as what it named, since `load` never imports on a file's word.
        for name, factory in (("encoder", self.encoder_factory), ("optimizer", self.optimization.factory)):
            if isinstance(self.init_arguments.get(name), str | os.PathLike | Mapping):
                self.init_arguments[name] = factory
        self.save_hyperparameters(recipes.describe(self.init_arguments))

    # What an algorithm defines.

    def data_needs(self) -> DataNeeds:
        raise NotImplementedError

    def build_networks(self, spec: Spec) -> None:
        raise NotImplementedError

    def make_updates(self) -> None:
        """Call `add_update` for each loss and its optimiser."""
        raise NotImplementedError

    def updates_per_collection(self, rollout_steps: int, num_envs: int) -> float:
        """Without replay. It tells `compiled="auto"` whether compiling will pay."""
        return 1

    def learn(self, batch: TensorDict) -> None:
        """From a rollout, or from a minibatch of replay, which every update has loaded already."""
        raise NotImplementedError

    def anneal(self) -> None:
        """Bring whatever follows a schedule up to date."""
        if self.optimization.is_changing:
            self.optimization.anneal(self.trainer.optimizers, self.remaining)

    def schedules(self) -> list[Schedule]:
        return [
            self.optimization.learning_rate,
            *(each for addon in self.addons for each in addon.schedules()),
        ]

    def configure_optimizers(self) -> Any:
        return self.optimization.make(self.parameters())

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """Films to log after each epoch, as `[frames, height, width, 3]` bytes, given the latest batch."""
        return {}

    def held_out_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """Named scalars for a minibatch of stored data that is not trained on."""
        raise NotImplementedError

    # What an algorithm calls.

    def make_encoder(self, spec: Spec, usual: EncoderFactory | None = None) -> ObservationEncoder:
        """The user's, or else the `usual` one, or else the default for the space."""
        if isinstance(self.encoder_factory, SavedEncoder):
            return self.encoder_factory.make(spec.observations, self.normalize_observations)
        factory = self.encoder_factory or usual
        return ObservationEncoder(spec.observations, factory, self.normalize_observations)

    def built_spec(self) -> Spec:
        if self.spec is None:
            raise RuntimeError("This module has no networks yet. Fit it, or get one from rl_lightning.load.")
        return self.spec

    def policy_encoder(self) -> ObservationEncoder:
        return next(part for part in self.policy.modules() if isinstance(part, ObservationEncoder))

    def layer_sizes(self, spec: Spec, usual: Sequence[int], on_images: Sequence[int]) -> Sequence[int]:
        if self.hidden_sizes is not None:
            return self.hidden_sizes
        return on_images if all(map(is_image, spec.observations.leaves)) else usual

    def only_optimizer(self) -> Optimizer:
        if len(self.trainer.optimizers) != 1:
            raise ValueError(
                f"{type(self).__name__} has one loss, so configure_optimizers must return one optimiser. "
                "For different settings per part, give it parameter groups."
            )
        return self.trainer.optimizers[0]

    def optimizers_for(self, *parts: str) -> list[Optimizer]:
        if len(self.trainer.optimizers) != len(parts):
            raise ValueError(
                f"configure_optimizers of {type(self).__name__} must return {len(parts)} optimisers: one for "
                f"{', then one for '.join(parts)}."
            )
        return self.trainer.optimizers

    def with_addon_losses(
        self, terms: dict[str, Tensor], batch: TensorDict, features: Tensor
    ) -> dict[str, Tensor]:
        for addon in self.addons:
            for name, term in addon.losses(batch, features).items():
                terms[name] = terms[name] + term if name in terms else term
        return terms

    @property
    def replay_loop(self) -> ReplayLoop:
        assert self._replay_loop is not None, "only while a module that needs replay is being fitted"
        return self._replay_loop

    def add_update(self, losses: Losses, optimizer: Optimizer) -> Update:
        self.active_updates.append(self._make_update(losses, optimizer))
        return self.active_updates[-1]

    def add_side_update(self, losses: Losses, optimizer: Optimizer) -> Update:
        """One that its maker loads with data of its own. Its terms are logged with the others."""
        self._side_updates.append(self._make_update(losses, optimizer))
        return self._side_updates[-1]

    def _make_update(self, losses: Losses, optimizer: Optimizer) -> Update:
        settings: Any = {"max_grad_norm": self.max_grad_norm, "compiled": self.compiles, "ranks": self.ranks}
        return Update(losses, optimizer, **settings)

    @property
    def remaining(self) -> float:
        """The share of the run that remained before the current collection, from 1 down to 0."""
        return self.source.plan.remaining(self.env_steps)

    # What users call.

    def predict(
        self,
        observation: Any,
        state: PredictState | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        reward: Any = None,
        action_mask: Any = None,
    ) -> tuple[Any, PredictState | None]:
        """The action, in the env's own space, for one raw observation or a batch; and the next `state`.

        Args:
            state: what the last call returned. None starts new episodes.
            episode_start: per env, whether the observation opens an episode.
            deterministic: take the most likely action, not a random draw.
            reward: the last raw reward. A policy that reads it needs it.
            action_mask: the env's, or one for each observation of a batch. True allows every action. A policy
                that was trained with masks needs one, unless the observation holds it.
        """
        spec, policy = self.built_spec(), self.playing_policy()
        return predict(
            policy,
            spec,
            observation,
            state,
            episode_start,
            deterministic,
            reward,
            action_mask,
            self.saw_masks,
        )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **overrides: Any) -> Any:  # type: ignore[override]
        """As `rl_lightning.load`, but the module is made from this class."""
        if overrides.pop("weights_only", None) is False or overrides.pop("strict", None) is False:
            raise ValueError("Checkpoints of rl_lightning are always loaded whole, and with weights_only.")
        if overrides.pop("hparams_file", None) is not None:
            raise ValueError(
                "A checkpoint holds its own settings. In place of hparams_file, pass name=value."
            )
        return records.load(checkpoint_path, overrides, RLModule, cls, map_location)

    # Settings that are assigned after construction.

    def settings_stage(self) -> Stage:
        if self._source is None:
            return Stage.NEW if self.spec is None else BUILT
        return TRAINING if self.active_updates else SET_UP

    @property
    def _is_fitting(self) -> bool:
        return self._source is not None and self.trainer.state.fn == "fit"

    def apply_setting(self, name: str, value: Any) -> None:
        is_fitting = self._is_fitting
        if is_fitting and name == "batch_size":
            require_room_for_minibatches(self)
        if is_fitting and self._settings[name].check in (Schedule, _schedule_as_given):
            Schedule(name, value).require_horizon(self.source.plan.horizon)
        for addon in self.addons:
            if addon.is_attached:
                addon.follow_settings(self)
        if name == "learning_rate":
            self.optimization.change_rate(value, self.trainer.optimizers if is_fitting else [])
            if self.active_updates:
                self.optimization.anneal(self.trainer.optimizers, self.remaining)
        elif name == "max_grad_norm":
            for update in (*self.active_updates, *self._side_updates):
                update.max_grad_norm = self.max_grad_norm

    def remember_setting(self, name: str, value: Any) -> None:
        super().remember_setting(name, value)
        self.hparams[name] = self._hparams_initial[name] = recipes.describe(value)  # For loggers.

    # The meeting with a DataModule.

    @property
    def validates(self) -> bool:
        return type(self).held_out_losses is not RLModule.held_out_losses

    def acting_policy(self) -> Policy:
        return self.policy

    def playing_policy(self) -> Policy:
        """The one that acts outside training: in evaluation, `predict`, exports and `collect`."""
        return self.policy

    def needed_info(self) -> dict[str, str]:
        return dict(ChainMap(dict(self.data_needs().info), *(addon.info for addon in self.addons)))

    def sum_over_ranks(self, *counts: int) -> list[int]:
        if self.ranks.size == 1:
            return list(counts)
        return self.ranks.sum(torch.tensor(counts, device=self.device)).tolist()

    def build(self, spec: Spec) -> None:
        """Make the networks, unless that has been done."""
        if self.spec is None:
            with ExitStack() as stack:
                ranks = self.trainer.num_devices if self._is_fitting else None
                stack.enter_context(weights_that_fit(self.hidden_sizes, ranks))
                for part in (self, *self.addons):
                    stack.enter_context(part.writing_attributes(type(part)))
                self.build_networks(spec)
                for addon in self.addons:
                    addon.attach(self)
                    addon.is_attached = True
            self.spec = spec
        elif not self.spec.fits(spec):
            raise ValueError(f"The module was built for {self.spec.contrast(spec)}")

    def bind(self, source: Source) -> None:
        trainer, plan = self.trainer, source.plan
        self._source = source
        if not self._is_fitting:  # Its seed is for this once.
            self._seed_to_restore = self.evaluation_seed
        if plan.seed_is_chosen or self.evaluation_seed is None:
            self.evaluation_seed = plan.seed
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        with seeded_globals(derive_seed(plan.seed, Stream.WEIGHTS)):
            self.build(plan.spec)
        flags.refuse_unworkable(trainer, self)
        lifecycle.install(trainer)
        if self._is_fitting:
            require_room_for_minibatches(self)
            self.task = plan.task
            for schedule in self.schedules():
                schedule.require_horizon(plan.horizon)

    @property
    def source(self) -> Source:
        if self._source is None:
            raise RuntimeError(f"{type(self).__name__} needs its data from a DataModule of rl_lightning.")
        return self._source

    def begin_training(self) -> None:
        replay = self.data_needs().replay
        self.compiles = decide_on_compiling(self)
        self._replay_loop = None if replay is None else ReplayLoop(self, replay.batch_size)
        self.optimization.follow(self.trainer.optimizers, self.learning_rate)
        self.make_updates()
        for addon in self.addons:
            addon.begin(self)

    def release(self) -> None:
        """Drop what belongs to one run, so that the module can be copied, pickled or fitted again."""
        self._source = None
        if self._seed_to_restore is not None:
            self.evaluation_seed, self._seed_to_restore = self._seed_to_restore, None
        self.ranks.close()
        self.ranks = Ranks()
        self.compiles = False
        self.active_updates: list[Update] = []
        self._side_updates: list[Update] = []
        self._replay_loop = None
        self.latest_batch: TensorDict | None = None
        self.optimization.release()
        for addon in self.addons:
            addon.end()

    # Lightning's hooks.

    @property
    def trainer(self) -> pl.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: pl.Trainer | None) -> None:
        vars(pl.LightningModule)["trainer"].fset(self, trainer)
        if trainer is not None:
            lifecycle.attach(trainer)

    def configure_callbacks(self) -> list[pl.Callback]:
        flags.refuse_unworkable(self.trainer, self)  # Ahead of Lightning's own checks, which name no mend.
        return []

    def training_step(self, batch: Any, batch_idx: int) -> None:
        """`batch` is a rollout, or for a module that needs replay a `ReplayFeed`."""
        self.step_metrics = {}
        self.optimization.hand_over(self.trainer, self.active_updates + self._side_updates)
        with threads_for_step(self.active_updates):
            if self._replay_loop is not None:
                with threads_for_updates(self.active_updates), period_of_replay(self):
                    self._replay_loop.run(batch)
            else:
                self.anneal()
                steps = int(self.ranks.sum(batch["valid"].sum()))
                self.learn(batch)
                self.latest_batch = batch
                self.env_steps += steps
                for addon in self.addons:
                    addon.learn(self)
        self.ranks.average_buffers(self)
        updates = [*self.active_updates, *self._side_updates]
        for name, value in joint_means([update.take_means() for update in updates]).items():
            self.step_metrics[name if "/" in name else f"loss/{name}"] = value
        optimizers = self.optimizers()
        first = optimizers[0] if isinstance(optimizers, list) else optimizers
        self.step_metrics["train/learning_rate"] = float(first.param_groups[0]["lr"])
        # With no gradients, a step changes nothing but `global_step`. Without it, `max_steps` would never
        # fire and `ModelCheckpoint` would save nothing.
        first.zero_grad(set_to_none=True)
        first.step(lambda: 0.0)

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Any] | None:
        """For held-out data. `Evaluation` plays episodes by itself."""
        if not self.source.plan.validates:
            return None
        with seeded_globals(batch_idx, self.device):  # The same draws in every epoch, and none of training's.
            if self.reward_normalizer is not None:
                batch["reward"] = self.reward_normalizer.scale(batch["reward"])
            terms = self.held_out_losses(batch)
        return {name: float(term) for name, term in terms.items() if name != "priority"}

    def test_step(self, batch: Any, batch_idx: int) -> dict[str, Any] | None:
        return self.validation_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The record has them. Left here, they would silently beat the command line in a `LightningCLI`.
        checkpoint.pop(self.CHECKPOINT_HYPER_PARAMS_KEY, None)

    def get_extra_state(self) -> dict[str, Any]:
        return records.record_of(self)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        records.restore(self, state, None if self._source is None else self._source.plan)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        record: Any = state_dict.get(records.RECORD_KEY)
        if self.spec is None and record is not None:
            self.set_extra_state(record)  # torch would look for our own parameters before building them.
        if record is not None and not self.active_updates:
            records.resume_settings(self, record)
        try:
            return super().load_state_dict(state_dict, *args, **kwargs)
        except RuntimeError as error:
            if record is None:
                raise
            raise ValueError(f"{records.describe_misfit(record, self.init_arguments)}\n{error}") from None

    def __getstate__(self) -> dict[str, Any]:
        of_the_run = dict.fromkeys(("_source", "_replay_loop", "latest_batch"))
        return super().__getstate__() | of_the_run | {"active_updates": [], "_side_updates": []}


def _schedule_as_given(name: str, value: ScheduleLike) -> ScheduleLike:
    """So that `module.learning_rate /= 2` works."""
    schedule = Schedule(name, value)
    return schedule(1.0) if schedule.is_constant else value


def load(path: CheckpointSource, **overrides: Any) -> Any:
    """The module that a checkpoint holds, on the CPU and ready to `predict`. It needs no env.

    The file never chooses code to run. A custom encoder or addon is found only if it has been imported;
    otherwise pass it, as `encoder=` or `addons=`. `overrides` replace any of the stored arguments.
    """
    return records.load(path, overrides, base=RLModule)
