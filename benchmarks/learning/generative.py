"""The checks of the pretraining modules that draw frames."""

import torch

from benchmarks.learning.checking import Check, preset_data
from benchmarks.learning.representation import features_of, fresh_frames, on_its_data, probe_for_the_dot
from rl_lightning import Addon, AttentiveVAEModule, BiGANModule


def frames_of_its_task(trainer):
    return fresh_frames(**trainer.lightning_module.task["kwargs"])["observation"]


@torch.no_grad()
def reconstructions_nearer_their_own_frame(trainer, frames_for=frames_of_its_task):
    """Than that of another episode. Chance is a half."""
    module, frames = trainer.lightning_module.eval(), frames_for(trainer)
    made, real = module.generate(module.codes(module.encoder(frames))), frames / 255
    own, other = ((made - each).square().sum((2, 3, 4)) for each in (real, real.roll(1, 1)))
    return (own < other).float().mean()


class JudgedApart(torch.nn.Module):
    """A verdict on the frame plus one on the latent, which cannot tell whether the two belong together."""

    def __init__(self, pair):
        super().__init__()
        self.pair = pair

    def forward(self, inputs):
        frame, latent, _ = inputs.chunk(3, -1)
        blank = torch.zeros_like(frame)
        return sum(self.pair(torch.cat([*parts, blank], -1)) for parts in [(frame, blank), (blank, latent)])


class UnpairedGAN(BiGANModule):
    def build_heads(self, spec, encoder):
        super().build_heads(spec, encoder)
        self.discriminator["pair"] = JudgedApart(self.discriminator["pair"])


def pairing(preset, measure=reconstructions_nearer_their_own_frame):
    return on_its_data(
        preset,
        0.8,
        {"model": UnpairedGAN},
        measure,
        score="reconstructions nearer their own frame than another",
        without="frame and latent judged apart",
    )


def with_glyphs_hidden(frames):
    """The red dot and the green goal each vanish from half of the frames, which leaves 0, 1 or 2 glyphs."""
    return frames * (torch.rand(*frames.shape[:-3], 1, 1, 3, device=frames.device) < 0.5)


class HiddenGlyphs(Addon):
    def transform_minibatch(self, batch):
        return batch.set("observation", with_glyphs_hidden(batch["observation"]))


class Forgetful(AttentiveVAEModule):
    """Each step of attention starts afresh, and knows nothing of the objects before it."""

    def attend(self, features, foreground, is_random):
        parts = self._window, self._paint
        return [self.attention(features, foreground, 1, *parts, is_random)[0] for _ in range(self.objects)]


def masks_on_different_glyphs(trainer):
    """How often one of the first two masks peaks on the dot and one on the goal, where those are apart."""
    frames = features_of(trainer)[1]["observation"].flatten(0, 1)
    peaks = torch.tensor(trainer.lightning_module.find_objects(frames).masks[:, :2]).flatten(2).argmax(-1)
    colours = frames.flatten(1, 2).gather(1, peaks.unsqueeze(-1).expand(-1, -1, 3))
    is_apart = frames[..., :2].amin(-1).flatten(1).amax(1) == 0
    return (colours.long().sum(1) == torch.tensor([255, 255, 0])).all(-1)[is_apart].float().mean()


def glyphs_counted_right(trainer):
    """The best constant guess is right half of the time."""
    frames = with_glyphs_hidden(features_of(trainer)[1]["observation"].flatten(0, 1))
    number = frames[:, ::4, ::4].any(-1).sum((1, 2))
    return (trainer.lightning_module.find_objects(frames).number == number.numpy()).mean()


def draws_with_one_dot(trainer):
    """Of frames decoded from the prior. Every real frame has exactly one red cell."""
    module = trainer.lightning_module
    frames = module.decoder(torch.randn(2000, module.latent_size))
    reds = frames[..., 0].float().view(-1, 6, 4, 6, 4).mean((2, 4))
    return ((reds > 127).sum((1, 2)) == 1).float().mean()


SOME_HIDDEN = preset_data("attentive-vae-dot") | {"model.addons": [{"class_path": HiddenGlyphs}]}
CHECKS = {
    "bigan": [pairing("bigan-dot")],
    "attentive-vae": [
        Check(
            "attentive-vae-dot",
            0.8,
            {"model": Forgetful},
            measure=masks_on_different_glyphs,
            changes=SOME_HIDDEN,
            score="frames whose first two masks lie on different glyphs",
            without="steps blind to the earlier ones",
        ),
        Check(
            "attentive-vae-dot",
            0.9,
            {"model.kl_coef": 0, "model.mask_coef": 0},
            measure=glyphs_counted_right,
            changes=SOME_HIDDEN,
            score="frames of 0, 1 or 2 glyphs that are counted right",
            without="no prior or mask penalty",
        ),
    ],
    "vae": [
        on_its_data(
            "vae-dot",
            None,
            {"model.kl_coef": 0},
            draws_with_one_dot,
            score="draws from the prior that hold one dot",
            without="no KL",
        ),
        on_its_data("vae-dot", 0.7, None, probe_for_the_dot, score="a probe for the dot"),
    ],
}
