"""The checks of the pretraining modules that draw frames."""

import torch

from benchmarks.learning.representation import features_of, on_its_data
from rl_lightning import AttentiveVAEModule


def reconstructions_nearer_their_own_frame(trainer):
    """Than that of another episode. Chance is a half."""
    features, frames = features_of(trainer)
    made, real = trainer.lightning_module.generate(features), frames["observation"] / 255
    own, other = ((made - each).square().sum((2, 3, 4)) for each in (real, real.roll(1, 1)))
    return (own < other).float().mean()


def masks_on_different_glyphs(trainer):
    """How often one mask peaks on the dot and the other on the goal, where those are apart."""
    features, frames = (each.flatten(0, 1) for each in features_of(trainer))
    module: AttentiveVAEModule = trainer.lightning_module
    peaks = module.draw(module.means(features))[1].flatten(2).argmax(-1)
    colours = frames["observation"].flatten(1, 2).gather(1, peaks.unsqueeze(-1).expand(-1, -1, 3))
    is_apart = frames["observation"][..., :2].amin(-1).flatten(1).amax(1) == 0
    return (colours.long().sum(1) == torch.tensor([255, 255, 0])).all(-1)[is_apart].float().mean()


CHECKS = {
    "bigan": [
        on_its_data(
            "bigan-dot",
            0.8,
            measure=reconstructions_nearer_their_own_frame,
            score="reconstructions nearer their own frame than another",
        )
    ],
    "attentive-vae": [
        on_its_data(
            "attentive-vae-dot",
            0.8,
            measure=masks_on_different_glyphs,
            score="frames whose two masks lie on different glyphs",
        )
    ],
    "vae": [on_its_data("vae-dot", None, score="a probe for the dot")],
}
