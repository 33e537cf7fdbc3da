"""Augmented temporal contrast (Stooke et al. 2021, arXiv:2009.08319), and its twin with no negatives."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.modules.addons.views import changeable_views, follow_views
from rl_lightning.modules.pretraining.base import PretrainingModule
from rl_lightning.nn.functional.losses import cosine
from rl_lightning.nn.latents import TemporalContrast
from rl_lightning.nn.layers import normed_mlp, target_copy
from rl_lightning.nn.observations import ObservationEncoder


class ATCModule(PretrainingModule):
    """Picks out the frame that comes `delta` steps later. It takes the arguments of `PretrainingModule` too.

    Args:
        delta: the steps between a pair's frames. Near an episode's end, the second is its last frame.
        shift: the most pixels by which each picture is moved at random.
        tau: how far each update moves the momentum encoder.
    """

    def __init__(self, *, delta: Count = 3, shift: Count = 4, tau: float = 0.01, **settings: Any) -> None:
        super().__init__(**settings)
        self.n_step = self.delta = self.changeable("delta", delta, checks.count)
        self.views = changeable_views(self, shift=shift)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        follow_views(self, name)
        if name == "delta":
            self.n_step = self.delta

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.contrast = TemporalContrast(encoder, self.sizes)

    def momentum_encoder(self) -> nn.Module:
        return self.contrast.target_encoder

    def make_updates(self) -> None:
        super().make_updates()
        self.replay_loop.add_targets({self.momentum_encoder(): self.encoder}, self.tau)

    def view(self, observation: Tree) -> Tree:
        return self.views(self.encoder.layout, observation)

    def encode(self, batch: TensorDict) -> Tensor:
        return self.encoder(self.view(batch["observation"]))

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        return self.contrast(features, self.view(batch["next_observation"]))


class ATSModule(ATCModule):
    """Augmented temporal similarity: predicts the direction of the later frame's code. Arguments as for ATC.

    Args:
        predictor: put an MLP between the two codes.
        stop_gradient: take the later code from the momentum encoder, less its mean over the minibatch. With
            neither, all codes become one.
    """

    def __init__(self, *, predictor: bool = True, stop_gradient: bool = True, **settings: Any) -> None:
        super().__init__(**settings)
        self.has_predictor = checks.flag("predictor", predictor)
        self.stop_gradient = self.changeable("stop_gradient", stop_gradient, checks.flag)

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.target_encoder = target_copy(encoder)
        self.predictor = (
            normed_mlp(encoder.size, self.sizes, encoder.size) if self.has_predictor else nn.Identity()
        )

    def momentum_encoder(self) -> nn.Module:
        return self.target_encoder

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        later = (self.target_encoder if self.stop_gradient else self.encoder)(
            self.view(batch["next_observation"])
        )
        if self.stop_gradient:
            # A fresh encoder's codes are nearly alike, and one constant would predict them.
            later = later - later.mean(1, keepdim=True)
        codes = features.detach().float()
        directions = codes / (codes.square().sum(-1, keepdim=True) + 1e-12).sqrt()
        return {
            "similarity": (2 - 2 * cosine(self.predictor(features).float(), later.float())).mean(),
            # 1 when codes point every way, and 0 when they have collapsed.
            "train/spread": (1 - directions.mean(1).square().sum()).clamp(min=0).sqrt(),
        }
