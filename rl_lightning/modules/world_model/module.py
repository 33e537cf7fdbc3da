"""A model of an env's observations, learned from random actions."""

import functools
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.declarations import setting
from rl_lightning.modules.forecasting import Forecaster
from rl_lightning.modules.world_model.networks import convolutional_predictor, lstm_predictor
from rl_lightning.modules.world_model.policy import Watcher
from rl_lightning.nn import (
    ActionEncoder,
    MapEncoder,
    MirrorEncoder,
    Spec,
    Tree,
    masked_mean,
    require_bounds,
    require_one_grid,
)
from rl_lightning.training.rollout_module import RolloutModule


class WorldModelModule(Forecaster, RolloutModule):
    """Predicts the next observation from its memory and the action, and acts at random.

    The memory lasts a whole episode, and gradients reach back `rollout_steps`. Box actions must be bounded.
    """

    core: Literal["lstm", "variational", "conv-gru"] = setting(
        "lstm",
        '"lstm" for any observations; "variational", which adds a latent for what is left to chance; or '
        '"conv-gru", whose memory is laid out as the one picture or board that it is shown.',
        until="built",
    )
    remembers: bool = setting(True, "keep the memory from one step to the next.")
    memory_size: int = setting(128, "the size of the LSTM.", until="built")
    latent_size: int = setting(8, "the size of the variational latent.", until="built")
    kl_coef: float = setting(1.0, "the weight of its KL from the prior.", low=0)
    channels: int = setting(
        16,
        "of the conv-GRU's memory. With an LSTM, of the first convolution on an image.",
        low=2,
        until="built",
    )
    batch_size: int = setting(8, "envs whose rollouts make a minibatch, per rank.")
    hidden_sizes = setting(None, "the layers of each MLP. None is (128,).")
    learning_rate = 2e-3
    n_epochs = 1
    max_grad_norm = 10.0
    omits = ("gamma", "normalize_rewards")

    policy: Watcher
    imagined_share = 0.25

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "remembers" and self.spec is not None:
            self.policy.remembers = self.remembers

    def data_needs(self) -> DataNeeds:
        return DataNeeds("rl_lightning/Maze-v0", num_envs=64, rollout_steps=16, total_steps=500_000)

    def build_networks(self, spec: Spec) -> None:
        require_bounds(self, spec)
        actions, sizes = ActionEncoder(spec.actions, clips=True), self.hidden_sizes or (128,)
        if self.core == "conv-gru":
            require_one_grid(self, spec, self.encoder_factory, "core='conv-gru'", "core='lstm'")
            encoder = self.make_encoder(spec, functools.partial(MapEncoder, channels=self.channels))
            predictor = convolutional_predictor(encoder, actions.size)
        else:
            default = functools.partial(MirrorEncoder, hidden_sizes=sizes, channels=self.channels)
            latents = self.latent_size if self.core == "variational" else 0
            predictor = lstm_predictor(
                self.make_encoder(spec, default),
                actions.size,
                self.memory_size,
                latents,
                sizes,
                self.channels,
            )
        self.policy = Watcher(predictor, actions, self.remembers)

    def addon_feature_size(self) -> int:
        return self.policy.predictor.core.size

    def minibatch_columns(self, rollout_steps: int, num_envs: int) -> tuple[int, int]:
        return num_envs, self.batch_size

    def encode(self, batch: TensorDict) -> Tensor:
        state = {name: rows[0] for name, rows in batch["state"].items()}
        actions = self.policy.action_encoder(batch["action"], batch.shape)
        return self.policy.watch(batch["observation"], actions, batch["first"], state)["hidden"]

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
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
