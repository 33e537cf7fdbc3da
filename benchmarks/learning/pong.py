"""The pretraining methods on random play of Pong, probed for the positions in its RAM."""

import functools

import gymnasium
import numpy as np
import torch

from benchmarks.learning.checking import Check, preset_data
from benchmarks.learning.generative import pairing, reconstructions_nearer_their_own_frame
from rl_lightning.nn import ObservationEncoder

# The player's and the other paddle's heights, and the ball's column and row, as in Anand et al. 2019.
POSITIONS, BALL_ROW = [51, 50, 49, 54], 54
GAMES, STEPS = 10, 600


@functools.cache
def frames_and_positions(side):
    """`[GAMES, STEPS]` of each, with the ball in play. Only a single env has RAM to read."""
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1), screen_size=side)
    env, frames, positions = gymnasium.wrappers.FrameStackObservation(env, 4), [], []
    generator = np.random.default_rng(1000)
    env.reset(seed=1000)
    while len(frames) < GAMES * STEPS:
        frame, _, terminated, truncated, _ = env.step(generator.integers(6))
        if (memory := env.unwrapped.ale.getRAM())[BALL_ROW]:
            frames.append(frame)
            positions.append(memory[POSITIONS])
        if terminated or truncated:
            env.reset()
    return [torch.tensor(np.array(each)).unflatten(0, (GAMES, STEPS)) for each in (frames, positions)]


def variance_explained(encoder, of):
    """By ridge regression, as the mean over some of the positions. Half fits it, and half scores it."""
    frames, positions = frames_and_positions(encoder.layout.space.shape[-1])
    with torch.no_grad():
        features = torch.stack([encoder.eval()(each) for each in frames]).double()
    (inputs, tests), (labels, answers) = (
        each.flatten(0, 1).chunk(2) for each in (features, positions[..., of].double())
    )
    inputs, tests = ((each - inputs.mean(0)) / (inputs.std(0) + 1e-9) for each in (inputs, tests))
    ridge = torch.eye(inputs.shape[1], dtype=torch.float64)
    weights = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ (labels - labels.mean(0)))
    errors = (tests @ weights + labels.mean(0) - answers).square().mean(0)
    return (1 - errors / answers.var(0)).mean()


def of_its_encoder(trainer, of):
    return variance_explained(trainer.lightning_module.encoder, of)


def of_a_random_encoder(trainer, of):
    trained = trainer.lightning_module.encoder
    return variance_explained(ObservationEncoder(trained.layout, trained.factory, trained.normalizes), of)


def some_frames(trainer):
    """`[T, GAMES]`."""
    frames, _ = frames_and_positions(trainer.lightning_module.shape[-1])
    return frames[:, ::10].transpose(0, 1)


def probe(method, of=slice(None), name="the paddles' and the ball's positions"):
    return Check(
        f"{method}-pong",
        None,
        functools.partial(of_a_random_encoder, of=of),
        measure=functools.partial(of_its_encoder, of=of),
        changes=preset_data(f"{method}-pong"),
        score=f"variance of {name} that a linear probe explains",
        without="a random encoder of the same width",
    )


METHODS = ("atc", "ats", "cpc", "pixel-control", "vae", "attentive-vae")
CHECKS = {}
LONG_CHECKS = {f"{method}-pong": [probe(method)] for method in METHODS} | {
    # Codes that merely look Gaussian pass the probe too, so the second check is that of the method itself.
    "bigan-pong": [
        probe("bigan"),
        pairing(
            "bigan-pong", functools.partial(reconstructions_nearer_their_own_frame, frames_for=some_frames)
        ),
    ],
    # It is meant to keep what the agent controls, and to drop the rest.
    "inverse-model-pong": [probe("inverse-model", slice(1), "the player's paddle's height")],
}
