"""The checks of the pretraining modules, and of agents whose encoders learn in other ways than by reward."""

import os
import uuid

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.learning.checking import Check, Made, held_out, preset_data, train
from rl_lightning import Addon, PixelControlModule
from rl_lightning.core import configs
from rl_lightning.envs.tasks import Dot
from rl_lightning.envs.tasks.maze import MOVES
from rl_lightning.experiments import presets


def fresh_frames(episodes=100, **options):
    """`[24, episodes]` frames of random play that no run has seen, their actions, and their `info`."""
    env, generator, steps = Dot(**options), np.random.default_rng(1000), []
    for episode in range(episodes):
        frame, info = env.reset(seed=1000 + episode)
        for action in generator.integers(5, size=24):
            steps.append({"observation": frame, "action": action, **info})
            frame, *_, info = env.step(action)
    fields = {name: torch.tensor(np.array([step[name] for step in steps])) for name in steps[0]}
    return TensorDict(fields, len(steps)).reshape(episodes, 24).transpose(0, 1)


def probe(features, labels):
    """The accuracy of logistic regression on each column of `[T, B, K]` labels.

    It is fitted on half of B, and scored on the rest.
    """
    half, features = features.shape[1] // 2, features.detach()
    features = (features - features.mean((0, 1))) / (features.std((0, 1)) + 1e-6)
    classes = int(labels.max()) + 1
    layer = torch.nn.Linear(features.shape[-1], labels.shape[-1] * classes)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def logits(part):
        return layer(features[:, part]).unflatten(-1, (-1, classes))

    def closure():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            logits(slice(half)).flatten(0, 2), labels[:, :half].flatten()
        )
        (loss := loss + 1e-4 * layer.weight.square().sum()).backward()
        return loss

    optimizer.step(closure)
    return (logits(slice(half, None)).argmax(-1) == labels[:, half:]).float().mean()


def features_of(trainer, **options):
    frames = fresh_frames(**options or trainer.lightning_module.task["kwargs"])
    with torch.no_grad():
        return trainer.lightning_module.eval().policy_encoder()(frames["observation"]), frames


def probe_for_the_dot(trainer):
    """Of its row and its column. Chance is 1 in 6."""
    features, frames = features_of(trainer)
    return probe(features, frames["place"])


def probe_for_the_distractors(trainer):
    """Of the row and the column of a lone distractor, which is as plain to see as the dot."""
    features, frames = features_of(trainer, distractors=1, wraps=True)
    blue = frames["observation"][:, :, ::4, ::4, 2].flatten(2).argmax(-1)
    return probe(features, torch.stack([blue // 6, blue % 6], -1))


def spread_of_the_codes(trainer):
    return trainer.callback_metrics["val/spread"]


def accuracy_on_held_out_actions(trainer):
    return trainer.callback_metrics["val/accuracy"]


def probe_for_the_velocity(trainer, has_memory=True):
    """One of four, from the fourth frame to the eighth."""
    features, frames = (each[:8] for each in features_of(trainer))
    if has_memory:
        frames["previous_reward"], frames["first"] = (
            torch.zeros(frames.shape),
            torch.zeros(frames.shape, dtype=bool),
        )
        features = trainer.lightning_module.contexts(frames, features)
    moves = (frames["velocity"].unsqueeze(-2) == torch.tensor(MOVES)).all(-1).long().argmax(-1, keepdim=True)
    return probe(features[3:], moves[3:])


def that_from_one_frame(trainer):
    return probe_for_the_velocity(trainer, has_memory=False)


class ShuffledPairs(Addon):
    def transform_minibatch(self, batch):
        return batch.set("next_observation", batch["next_observation"].roll(1, 1))


class OneFrame(Addon):
    def transform_minibatch(self, batch):
        return batch.set("observation", batch["observation"][:1].expand_as(batch["observation"]))


class ActionBlind(PixelControlModule):
    def values(self, features, head=None):
        values = super().values(features, head)
        return values.mean(-2, keepdim=True).expand_as(values)


def control_of_neighbouring_cells(trainer):
    """How often the action with the highest value for a cell beside the dot is the one that enters it."""
    features, frames = features_of(trainer)
    best, hits = trainer.lightning_module.values(features).argmax(-2), []
    for action, move in enumerate(MOVES):
        cell = frames["place"] + torch.tensor(move)
        index = (6 * cell[..., :1] + cell[..., 1:]).clamp(0, 35)
        hits.append((best.gather(-1, index)[..., 0] == action)[((cell >= 0) & (cell < 6)).all(-1)])
    return torch.cat(hits).float().mean()


def return_on_unseen_backgrounds(trainer):
    return held_out(trainer, env_kwargs={"random_background": True})["eval/return"]


def place_less_colour(trainer):
    """In the tied dimensions: how far a probe for the dot gets from chance to perfect, less the same for the
    background, as whether each of its colours is above the median."""
    features, frames = features_of(trainer, episodes=400, random_background=True)
    features, frames = features[::6, :, : trainer.lightning_module.addons[0].tied], frames[::6]
    place, colour = probe(features, frames["place"]), probe(features, (frames["background"] > 63).long())
    return (place - 1 / 6) / (5 / 6) - (colour - 0.5) / 0.5


def pretrained(seed, changes):
    """With the narrow convolutions of `ppo-atc-dot`."""
    encoder = configs.read(presets.find("ppo-atc-dot"))["model"]["init_args"]["encoder"]
    trainer = train("atc-dot", seed, preset_data("atc-dot") | {"model.encoder": encoder} | changes)
    trainer.save_checkpoint(path := os.path.abspath(f"encoder-{uuid.uuid4().hex}.ckpt"))
    return path


def on_its_data(preset, mark, ablation=None, measure=probe_for_the_dot, **settings):
    return Check(preset, mark, ablation, measure=measure, changes=preset_data(preset), **settings)


SHUFFLED = {"model.addons": [{"class_path": ShuffledPairs}]}
CHECKS = {
    "atc": [
        on_its_data("atc-dot", 0.7, SHUFFLED, score="a probe for the dot", without="shuffled pairs"),
    ],
    "ats": [
        on_its_data("ats-dot", 0.7, SHUFFLED, score="a probe for the dot", without="shuffled pairs"),
        on_its_data(
            "ats-dot",
            0.3,
            {"model.predictor": False, "model.stop_gradient": False},
            spread_of_the_codes,
            score="spread of the codes",
            without="no predictor or stop-gradient",
        ),
    ],
    "cpc": [
        on_its_data(
            "cpc-dot",
            0.9,
            that_from_one_frame,
            probe_for_the_velocity,
            score="a probe for the dot's velocity",
            without="from one frame",
        ),
    ],
    "inverse-model": [
        on_its_data(
            "inverse-model-dot",
            0.95,
            {"model.addons": [{"class_path": OneFrame}]},
            accuracy_on_held_out_actions,
            is_strict=True,
            score="accuracy on held-out actions",
            without="the first frame in place of the second",
        ),
        on_its_data(
            "inverse-model-dot",
            0.7,
            probe_for_the_distractors,
            score="a probe for the dot",
            without="a probe for a distractor",
        ),
    ],
    "pixel-control": [
        on_its_data(
            "pixel-control-dot",
            0.8,
            {"model": ActionBlind},
            control_of_neighbouring_cells,
            score="how often a cell's best action enters it",
            without="an action-blind head",
        )
    ],
    "rl-with-ul": [Check("ppo-atc-dot", 18, {"addon.updates_per_step": 0}, without="no ATC updates")],
    "rl-from-ul": [
        Check(
            "ppo-dot",
            None,
            {"model.encoder": Made(pretrained, changes={"model.addons": [{"class_path": ShuffledPairs}]})},
            changes={"model.encoder": Made(pretrained, changes={})},
            score="return, with frozen convolutions from ATC",
            without="one from shuffled pairs",
        )
    ],
    "rad": [
        Check(
            "ppo-rad-dot",
            None,
            {"model.addons": []},
            measure=return_on_unseen_backgrounds,
            score="return on unseen backgrounds",
            without="no augmentation",
        )
    ],
    "discrete-sac-ae": [
        Check("discrete-sac-ae-dot", 18, {"addon.coef": 0}, without="the autoencoder's weight 0")
    ],
    "ppo-vae": [
        Check(
            "ppo-vae-dot",
            0.5,
            {"addon.tie_coef": 0},
            measure=place_less_colour,
            score="in the tied features, a probe for place less one for colour",
            without="untied",
        )
    ],
}
