"""What the pretraining modules share."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.contracts import DataNeeds, SequenceShape
from rl_lightning.core.declarations import setting
from rl_lightning.nn import (
    EncoderFactory,
    LatentEncoder,
    ObservationEncoder,
    Spec,
    UniformPolicy,
    acting_mode,
    read_observation,
)
from rl_lightning.training.replay_module import ReplayModule

_DEFAULT_SIZES = (128,)
REWARD_SETTINGS = ("gamma", "normalize_rewards")
"""What a method that reads no rewards omits."""
PICTURED = 8
"""The columns of a logged picture."""


class PretrainingModule(ReplayModule):
    """Trains an encoder on replayed steps, and has validation losses. Given a sampler, it acts at random.

    A method defines `build_heads` and `losses`.
    """

    latent_size: int = setting(64, "the outputs of the default encoder, a `LatentEncoder`.", until="built")
    channels: int = setting(16, "of its first convolution, and of a decoder's last.", low=2, until="built")
    batch_size = setting(64, "samples in a minibatch, per rank.")
    hidden_sizes = setting(None, "the layers of each MLP. None is (128,).")
    learning_rate = 1e-3
    max_grad_norm = 10.0
    omits: ClassVar[Sequence[str]] = ("n_step",)

    takes_whole_encoder: ClassVar = True

    policy: UniformPolicy
    sequence_length: int | None = None
    """None samples transitions, whose `next_observation` is `n_step` steps on."""
    default_env: ClassVar = "rl_lightning/Dot-v0"

    @property
    def sizes(self) -> Sequence[int]:
        return self.hidden_sizes or _DEFAULT_SIZES

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        raise NotImplementedError

    @property
    def encoder(self) -> ObservationEncoder:
        return self.policy.encoder

    def default_encoder(self) -> EncoderFactory | None:
        return functools.partial(
            LatentEncoder, size=self.latent_size, channels=self.channels, hidden_sizes=self.sizes
        )

    def data_needs(self) -> DataNeeds:
        shape = SequenceShape(0, self.sequence_length, stride=1) if self.sequence_length else None
        samples = self.batch_size * (self.sequence_length or 1)
        replay = self.replay_needs(ratio=samples / 4, warmup_steps=1000, sequences=shape)
        return DataNeeds(self.default_env, num_envs=8, rollout_steps=4, total_steps=10_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        self.policy = UniformPolicy(spec.actions, self.make_encoder(spec, self.default_encoder()))
        self.build_heads(spec, self.encoder)

    def held_out_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.losses(batch, self.encode(batch))

    def embed(self, observation: Any) -> Any:
        """The encoder's features of one raw observation or a batch, as a NumPy array."""
        spec = self.built_spec().public
        leaves, is_batch = read_observation(spec, observation)
        with acting_mode(self):
            tree = spec.observations.nest([torch.tensor(leaf, device=self.device) for leaf in leaves])
            features = self.encoder(tree).cpu().numpy()
        return features if is_batch else features[0]
