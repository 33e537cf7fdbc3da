"""A model of an env's observations, learned from random actions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.compiler.periods import undisturbed
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.modules.world_model.forecasting import Forecaster
from rl_lightning.modules.world_model.networks import convolutional_predictor, lstm_predictor
from rl_lightning.modules.world_model.policy import Watcher
from rl_lightning.nn.decoders import MirrorEncoder
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.heads import ActionEncoder
from rl_lightning.nn.maps import MapEncoder
from rl_lightning.training.compiling import threads_for_updates
from rl_lightning.training.requirements import require_bounds, require_one_grid
from rl_lightning.training.updates.minibatches import shuffled_columns


class WorldModelModule(Forecaster):
    """Predicts the next observation from its memory and the action, and acts at random.

    The memory lasts a whole episode, and gradients reach back `rollout_steps`. Box actions must be bounded.
    It takes the arguments of `RLModule` too, but for those about rewards, which it does not read.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        core: "lstm" for any observations; "variational", which adds a latent for what is left to chance; or
            "conv-gru", whose memory is laid out as the one picture or board that it is shown.
        remembers: keep the memory from one step to the next.
        batch_size: envs whose rollouts make a minibatch, per rank.
        n_epochs: passes over each rollout.
        memory_size: the size of the LSTM.
        latent_size: the size of the variational latent.
        kl_coef: the weight of its KL from the prior.
        hidden_sizes: the layers of each MLP. None is (128,).
        channels: of the conv-GRU's memory. With an LSTM, of the first convolution on an image.
        max_grad_norm: the limit on the gradient's norm, or None.
    """

    policy: Watcher
    imagined_share = 0.25

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 2e-3,
        core: str = "lstm",
        remembers: bool = True,
        batch_size: Count = 8,
        n_epochs: Count = 1,
        memory_size: Count = 128,
        latent_size: Count = 8,
        kl_coef: float = 1.0,
        hidden_sizes: Sequence[int] | None = None,
        channels: Count = 16,
        max_grad_norm: float | None = 10.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, hidden_sizes=hidden_sizes, max_grad_norm=max_grad_norm, **settings
        )
        if self.reward_normalizer is not None:
            raise ValueError("WorldModelModule reads no rewards, so normalize_rewards would do nothing.")
        self.core = self.changeable(
            "core", core, checks.choice, ["lstm", "variational", "conv-gru"], until=BUILT
        )
        self.remembers = self.changeable("remembers", remembers, checks.flag)
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.n_epochs = self.changeable("n_epochs", n_epochs, checks.count)
        self.memory_size = self.changeable("memory_size", memory_size, checks.count, until=BUILT)
        self.latent_size = self.changeable("latent_size", latent_size, checks.count, until=BUILT)
        self.kl_coef = self.changeable("kl_coef", kl_coef, checks.number, 0)
        self.channels = self.changeable("channels", channels, checks.count, 2, until=BUILT)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "remembers" and self.spec is not None:
            self.policy._remembers = self.remembers

    def data_needs(self) -> DataNeeds:
        return DataNeeds("rl_lightning/Maze-v0", num_envs=64, rollout_steps=16, total_steps=500_000)

    def build_networks(self, spec: Spec) -> None:
        require_bounds(self, spec)
        actions, sizes = ActionEncoder(spec.actions, clips=True), self.hidden_sizes or (128,)
        if self.core == "conv-gru":
            require_one_grid(self, spec, "core='conv-gru'", "core='lstm'")
            encoder = self.make_encoder(spec, functools.partial(MapEncoder, channels=self.channels))
            predictor = convolutional_predictor(encoder, actions.size)
        else:
            usual = functools.partial(MirrorEncoder, hidden_sizes=sizes, channels=self.channels)
            latents = self.latent_size if self.core == "variational" else 0
            predictor = lstm_predictor(
                self.make_encoder(spec, usual), actions.size, self.memory_size, latents, sizes, self.channels
            )
        self.policy = Watcher(predictor, actions, self.remembers)
        for addon in self.addons:
            addon.build(spec, predictor.core.size)

    def make_updates(self) -> None:
        self.add_update(self._minibatch_losses, self.only_optimizer())

    def updates_per_collection(self, rollout_steps: int, num_envs: int) -> float:
        return self.n_epochs * math.ceil(num_envs / self.batch_size)

    def learn(self, batch: TensorDict) -> None:
        self.policy.predictor.encoder.update_statistics(batch["observation"], batch["valid"], self.ranks.sum)
        batch = batch.copy()
        with acting_mode(self):
            for addon in self.addons:
                batch = addon.transform_collection(batch)
        (update,) = self.active_updates
        with threads_for_updates(self.active_updates), undisturbed():
            update.load(batch)
            for _ in range(self.n_epochs):
                for columns in shuffled_columns(batch.shape[1], self.batch_size):
                    update.step(columns)
                    self.updates += 1

    def _minibatch_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        for addon in self.addons:
            batch = addon.transform_minibatch(batch)
        state = {name: rows[0] for name, rows in batch["state"].items()}
        actions = self.policy.action_encoder(batch["action"], batch.shape)
        features = self.policy.watch(batch["observation"], actions, batch["first"], state)["hidden"]
        return self.with_addon_losses(self.losses(batch, features), batch, features)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`."""
        each = self.policy.predictor.losses(features, batch["next_observation"])
        weights = {"observation": 1.0, "kl": self.kl_coef}
        return {name: weights[name] * masked_mean(loss, batch["valid"]) for name, loss in each.items()}

    def successors(self, known: Tree, count: int, actions: Tensor) -> Tree:
        policy, layout = self.policy, self.policy.predictor.encoder.layout
        first = torch.zeros(actions.shape[:2], dtype=torch.bool, device=self.device)
        state, observation, predicted = policy.initial_state(actions.shape[1]), known, []
        for steps in [slice(count), *(slice(step, step + 1) for step in range(count, len(actions)))]:
            states = policy.watch(observation, actions[steps], first[steps], state)
            predicted.append(layout.unnest(policy.predictor.successor(states["hidden"])))
            state = {name: rows[-1] for name, rows in states.items()}
            observation = layout.nest([leaf[-1:] for leaf in predicted[-1]])
        return layout.nest([torch.cat(leaves) for leaves in zip(*predicted, strict=True)])
