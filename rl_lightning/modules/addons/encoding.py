"""What the addons that train an agent's encoder share."""

from rl_lightning.core.declarations import setting
from rl_lightning.nn import ObservationEncoder
from rl_lightning.training.addon import Addon, AddonHost


class EncoderAddon(Addon):
    stop_gradient: bool = setting(
        False, "only this trains the encoder, and no loss of the agent's does.", until="built"
    )

    trains_encoder = True

    def attach(self, module: AddonHost) -> None:
        self._encoder = (module.policy_encoder(),)  # In a tuple, its weights do not count as this addon's.
        if self.encoder.is_frozen or not self.encoder.has_trainable_weights:
            raise ValueError(
                f"{type(self).__name__} trains the encoder, but this one is frozen or has no weights. Pass "
                "encoder=LatentEncoder, or frozen=False with a saved one."
            )
        if self.trains_encoder:
            self.encoder.stops_gradient |= self.stop_gradient
            return
        for part in module.modules():
            if isinstance(part, ObservationEncoder) and part.trunk() == self.encoder.trunk():
                part.stops_at_trunk |= self.stop_gradient

    @property
    def encoder(self) -> ObservationEncoder:
        return self._encoder[0]
