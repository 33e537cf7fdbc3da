"""What the pretraining modules share."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds, SequenceShape
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.latents import LatentEncoder
from rl_lightning.nn.observations import EncoderFactory, ObservationEncoder
from rl_lightning.nn.policies.predict import read_observation
from rl_lightning.nn.policies.uniform import UniformPolicy
from rl_lightning.training.module import RLModule

_DEFAULT_SIZES = (128,)
PICTURED = 8
"""The columns of a logged picture."""


class PretrainingModule(RLModule):
    """Trains an encoder on replayed steps, and has validation losses. Given a sampler, it acts at random.

    A method defines `build_heads` and `losses`. Each takes these arguments, and those of `RLModule`.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        batch_size: samples in a minibatch, per rank.
        latent_size: the outputs of the usual encoder, a `LatentEncoder`.
        channels: of its first convolution, and of a decoder's last.
        hidden_sizes: the layers of each MLP. None is (128,).
        max_grad_norm: the limit on the gradient's norm, or None.
    """

    policy: UniformPolicy
    n_step = 1
    sequence_length: int | None = None
    """None samples transitions, whose `next_observation` is `n_step` steps on."""
    default_env = "rl_lightning/Dot-v0"

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count = 64,
        latent_size: Count = 64,
        channels: Count = 16,
        hidden_sizes: Sequence[int] | None = None,
        max_grad_norm: float | None = 10.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, hidden_sizes=hidden_sizes, max_grad_norm=max_grad_norm, **settings
        )
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.latent_size = self.changeable("latent_size", latent_size, checks.count, until=BUILT)
        self.channels = self.changeable("channels", channels, checks.count, 2, until=BUILT)
        self.sizes = self.hidden_sizes or _DEFAULT_SIZES

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "hidden_sizes":
            self.sizes = self.hidden_sizes or _DEFAULT_SIZES

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        raise NotImplementedError

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`."""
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
        replay = ReplayNeeds(self.batch_size, self.gamma, self.n_step, samples / 4, 1000, sequences=shape)
        return DataNeeds(self.default_env, num_envs=8, rollout_steps=4, total_steps=10_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        self.policy = UniformPolicy(spec.actions, self.make_encoder(spec, self.default_encoder()))
        self.build_heads(spec, self.encoder)
        for addon in self.addons:
            addon.build(spec, self.encoder.size)

    def make_updates(self) -> None:
        self.replay_loop.add_update(self.losses, self.encode, self.only_optimizer())

    def learn(self, batch: TensorDict) -> None:
        for update in self.active_updates:
            update.step()
        self.replay_loop.update_targets()

    def encode(self, batch: TensorDict) -> Tensor:
        return self.encoder(batch["observation"])

    def held_out_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.losses(batch, self.encode(batch))

    def embed(self, observation: Any) -> Any:
        """The encoder's features of one raw observation or a batch, as a NumPy array."""
        spec = self.built_spec()
        leaves, is_batch = read_observation(spec, observation)
        with acting_mode(self):
            tree = spec.observations.nest([torch.tensor(leaf, device=self.device) for leaf in leaves])
            features = self.encoder(tree).cpu().numpy()
        return features if is_batch else features[0]
