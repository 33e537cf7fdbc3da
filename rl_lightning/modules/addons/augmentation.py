"""Reinforcement learning with augmented data (Laskin et al. 2020, arXiv:2004.14990)."""

from tensordict import TensorDict

from rl_lightning.core.declarations import setting
from rl_lightning.core.settings import HasSettings
from rl_lightning.nn import Layout, Spec, Views
from rl_lightning.training.addon import Addon


class ViewSettings(HasSettings):
    shift: int = setting(4, "the most pixels by which a picture is moved. Its edge fills the gap.", low=0)
    crop: float = setting(
        1.0, "a window with this share of each side is enlarged to the whole.", low=0.01, high=1
    )
    cutout: float = setting(0.0, "a rectangle with this share of each side is made black.", low=0, high=1)
    color: float = setting(
        0.0, "how much each colour's contrast and brightness may change. For bytes only.", low=0, high=1
    )

    layout: Layout | None = None

    @property
    def views(self) -> Views:
        return Views(self.shift, self.crop, self.cutout, self.color)

    def check_settings(self) -> None:
        if self.layout is not None:
            self.views.require_pictures(self, self.layout)

    def build(self, spec: Spec, feature_size: int) -> None:
        self.layout = spec.observations
        self.check_settings()


class Augmentation(ViewSettings, Addon):
    """Changes the pictures of each minibatch at random, on its device. Acting and replay see the real ones.

    Each sample gets its own changes, and its successor others. A stack or a sequence changes as one.
    """

    shares_trunk: bool = setting(
        True,
        "an actor reads the convolutions of its critics, which alone train them. Otherwise it has its own.",
        until="built",
    )
    settings_before = {4: {"shares_trunk": False}}  # noqa: RUF012

    def build(self, spec: Spec, feature_size: int) -> None:
        super().build(spec, feature_size)
        self._privileged = tuple(map(str, spec.whole.privileged))

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        assert self.layout is not None
        # A rollout's targets are settled by now, so its successors are not read.
        for name in ("observation",) if "advantage" in batch else ("observation", "next_observation"):
            if name in batch:
                view = self.views(self.layout, batch[name])
                for key in self._privileged:  # Critics get these as they are.
                    view[key] = batch[name, key]
                batch[name] = view
        return batch
