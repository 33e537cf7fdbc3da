"""Augmented temporal contrast (Stooke et al. 2021, arXiv:2009.08319), and its twin with no negatives."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import (
    ObservationEncoder,
    Spec,
    TemporalContrast,
    Tree,
    Views,
    cosine,
    normed_mlp,
    target_copy,
)


class ATCModule(PretrainingModule):
    """Picks out the frame that comes `delta` steps later."""

    delta: int = setting(
        3, "the steps between a pair's frames. Near an episode's end, the second is its last frame."
    )
    shift: int = setting(4, "the most pixels by which each picture is moved at random.", low=0)
    shift_probability: float = setting(1.0, "the share of the pictures that are moved.", low=0, high=1)
    sequence_length: int | None = setting(
        None,
        "each sample is this many pairs in a row. They are hard to tell apart by what changes slowly, such "
        "as a game's score, so the codes must hold what moves. None is single pairs.",
        until="set_up",
    )
    tau: float = setting(0.01, "how far each update moves the momentum encoder.", low=0, high=1)
    omits: ClassVar[Sequence[str]] = REWARD_SETTINGS

    @property
    def n_step(self) -> int:  # type: ignore[override]
        return self.delta

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.contrast = TemporalContrast(encoder, self.sizes)

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return self.contrast.target_networks(self.encoder)

    def view(self, observation: Tree) -> Tree:
        return Views(self.shift, probability=self.shift_probability)(self.encoder.layout, observation)

    def pairs(self, batch: TensorDict) -> TensorDict:
        """`[1, N]`, with `observation`, `next_observation` and `valid`."""
        if self.sequence_length is None:
            return batch
        earlier = batch[: self.sequence_length].select("observation", "valid")
        earlier["next_observation"] = batch[self.delta :]["observation"]
        # A frame is real if the step before it is.
        earlier["valid"] = earlier["valid"] & batch["valid"][self.delta - 1 : -1]
        return earlier.reshape(1, -1)

    def encode(self, batch: TensorDict) -> Tensor:
        return self.encoder(self.view(self.pairs(batch)["observation"]))

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        pairs = self.pairs(batch)
        return self.contrast(features, self.view(pairs["next_observation"]), pairs["valid"])


class ATSModule(ATCModule):
    """Augmented temporal similarity: predicts the direction of the later frame's code."""

    predictor: Any = setting(
        True,
        "put an MLP between the two codes.",
        until="constructed",
        check=checks.flag,
        accepts=bool,
        attribute="has_predictor",
    )
    stop_gradient: bool = setting(
        True,
        "take the later code from the momentum encoder, less its mean over the minibatch. With neither, all "
        "codes become one.",
    )

    omits = (*REWARD_SETTINGS, "sequence_length")

    has_predictor: bool

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.target_encoder = target_copy(encoder)
        self.predictor = (
            normed_mlp(encoder.size, self.sizes, encoder.size) if self.has_predictor else nn.Identity()
        )

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return {self.target_encoder: self.encoder}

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
