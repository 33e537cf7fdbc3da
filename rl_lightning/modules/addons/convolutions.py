"""What passes from an encoder's convolutions to its dense layer (Stooke et al. 2021, arXiv:2009.08319)."""

from rl_lightning.core.declarations import setting
from rl_lightning.nn import ObservationEncoder, RunningMoments
from rl_lightning.training.addon import Addon, AddonHost


class Convolutions(Addon):
    """Keeps the agent's gradient out of its convolutions, or scales their output, in any of our encoders."""

    stop_gradient: bool = setting(
        False, "no loss of the agent's trains them. Unless an addon does, they stay random.", until="built"
    )
    normalize: bool = setting(
        False,
        "divide their output by its running spread, over all channels and places. Pretrained ones may give "
        "numbers of any size.",
        until="built",
    )

    def check_settings(self) -> None:
        if not (self.stop_gradient or self.normalize):
            raise ValueError("Convolutions would do nothing. Pass stop_gradient=True or normalize=True.")

    def attach(self, module: AddonHost) -> None:
        if not module.policy_encoder().has_trunk:
            raise ValueError(
                "Convolutions needs an encoder that tells its convolutions from its dense layer. Observe "
                "pictures, with the default encoder or a subclass of rl_lightning.nn.TwoStageEncoder."
            )
        for part in list(module.modules()):
            if isinstance(part, ObservationEncoder) and part.has_trunk:
                part.stops_at_trunk |= self.stop_gradient
                if self.normalize:
                    part.trunk_moments = RunningMoments(())
