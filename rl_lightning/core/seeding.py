"""Independent random streams from one run seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """What a derived seed is for. The values are part of every stored run's evaluation seeds."""

    WEIGHTS = 0
    LEARNER = 1
    SAMPLER = 2
    ENV = 3
    NOISE = 4
    STAGGER = 5
    WORKER = 6
    EVALUATION = 7
    TEST = 8
    REPLAY = 9
    PROBE = 10
    RESTART = 11
    COLLECT = 12


def derive_seed(seed: int, stream: Stream, *indices: int) -> int:
    """Hash rather than add: with `seed + index`, neighbouring seeds would share most of their envs."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *indices))
    return int(sequence.generate_state(1)[0] >> 1)  # Some simulators take a signed 32-bit seed.


def fresh_seed() -> int:
    """A seed that follows `seed_everything`, yet differs between two runs of one process."""
    return int(torch.randint(2**31, (), device="cpu"))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's CPU generators for a block, and put them back after it."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
