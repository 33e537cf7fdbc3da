"""What the addons that train an agent's encoder share."""

from typing import TYPE_CHECKING

from rl_lightning.core import checks
from rl_lightning.core.settings import BUILT
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.training.addon import Addon

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule


class EncoderAddon(Addon):
    trains_encoder = True

    def __init__(self, stop_gradient: bool) -> None:
        super().__init__()
        self.stop_gradient = self.changeable("stop_gradient", stop_gradient, checks.flag, until=BUILT)

    def attach(self, module: "RLModule") -> None:
        self._encoder = (module.policy_encoder(),)  # In a tuple, its weights do not count as this addon's.
        if not any(weight.requires_grad for weight in self.encoder.parameters()):
            raise ValueError(
                f"{type(self).__name__} trains the encoder, but this one is frozen or has no weights. Pass "
                "encoder=LatentEncoder, or frozen=False with a saved one."
            )
        self.encoder.stops_gradient |= self.stop_gradient

    @property
    def encoder(self) -> ObservationEncoder:
        return self._encoder[0]
