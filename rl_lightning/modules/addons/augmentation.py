"""Reinforcement learning with augmented data (Laskin et al. 2020, arXiv:2004.14990)."""

from typing import Any

from tensordict import TensorDict

from rl_lightning.core.checks import Count
from rl_lightning.core.specs import Spec
from rl_lightning.modules.addons.views import changeable_views, follow_views
from rl_lightning.training.addon import Addon


class Augmentation(Addon):
    """Changes the pictures of each minibatch at random, on its device. Acting and replay see the real ones.

    Each sample gets its own changes, and its successor others. A stack or a sequence changes as one.

    Args:
        shift: the most pixels by which a picture is moved. Its edge fills the gap.
        crop: a window with this share of each side is enlarged to the whole.
        cutout: a rectangle with this share of each side is made black.
        color: how much each colour's contrast and brightness may change, from 0 to 1. For bytes only.
    """

    def __init__(
        self, *, shift: Count = 4, crop: float = 1.0, cutout: float = 0.0, color: float = 0.0
    ) -> None:
        super().__init__()
        self.views = changeable_views(self, shift=shift, crop=crop, cutout=cutout, color=color)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        follow_views(self, name, self.layout if self.is_attached else None)

    def build(self, spec: Spec, feature_size: int) -> None:
        self.views.require_pictures(self, spec.observations)
        self.layout = spec.observations

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        # A rollout's targets are settled by now, so its successors are not read.
        for name in ("observation",) if "advantage" in batch else ("observation", "next_observation"):
            if name in batch:
                batch[name] = self.views(self.layout, batch[name])
        return batch
