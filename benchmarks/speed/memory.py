"""What replay costs in resident memory, and in time as it grows."""

import time
from statistics import median

CAPACITIES = (100_000, 1_000_000)
NUM_ENVS, EPISODE, BATCH_SIZE = 8, 200, 64
# The shape and dtype of a frame, how many make an observation, and the replay's options.
KINDS = {
    "vectors, uniform": ((4,), "float32", 1, {}),
    "vectors, prioritised, 3-step": ((4,), "float32", 1, {"alpha": 0.6, "n_step": 3}),
    "Atari frames, prioritised, 3-step": ((84, 84), "uint8", 4, {"alpha": 0.6, "n_step": 3}),
}


def replay_memory(kind):
    import numpy as np
    import psutil

    from rl_lightning.core.arrays import bytes_of
    from rl_lightning.data.replay.buffer import Replay
    from rl_lightning.data.replay.stacks import Stack

    frame, dtype, depth, options = KINDS[kind]
    generator = np.random.default_rng(0)
    episode = _episode(frame, dtype, depth, generator)
    fields = {
        key: (rows.shape[2:], rows.dtype)
        for key, rows in episode.items()
        if key[0] not in ("valid", "next_observation")
    }
    stacks = {("observation",): Stack(depth, 1)} if depth > 1 else {}

    def make(capacity):
        return Replay(
            fields, num_envs=NUM_ENVS, capacity=capacity, gamma=0.99, stacks=stacks, **options
        ).open()

    def fill(replay, steps):
        for _ in range(steps // (EPISODE * NUM_ENVS)):
            replay.add(episode)
        return psutil.Process().memory_info().rss

    scratch = make(4 * EPISODE * NUM_ENVS)
    before = fill(scratch, 20 * EPISODE * NUM_ENVS)  # So that temporaries have taken their share already.
    replays, full, growth = [], [], []
    for capacity in CAPACITIES:
        replays.append(make(capacity))
        once, later = fill(replays[-1], capacity * 11 // 10), fill(replays[-1], capacity)
        full.append((once - before) / capacity)
        growth.append((later - once) / capacity)
        before = later

    pieces = [
        {key: rows[start : start + 4] for key, rows in episode.items()} for start in range(0, EPISODE, 4)
    ]

    def sample(replay, _):
        _, rows = replay.sample(BATCH_SIZE, generator)
        if replay.is_prioritized:
            replay.reprioritize(rows, generator.random(BATCH_SIZE))

    def microseconds(action, replay):
        started = time.perf_counter()
        for piece in pieces * 4:
            action(replay, piece)
        return (time.perf_counter() - started) / len(pieces) / 4 * 1e6

    result = {"raw": bytes_of(fields | {("observation",): (frame, dtype)}), "full": full, "growth": growth}
    for name, action in (("add", Replay.add), ("sample", sample)):
        rounds = [[microseconds(action, replay) for replay in replays] for _ in range(9)]
        result[name] = [median(times) for times in zip(*rounds, strict=True)]
    return result


def _episode(frame, dtype, depth, generator):
    import numpy as np

    frames = generator.integers(256, size=(EPISODE + depth, NUM_ENVS, *frame), dtype=np.uint8).astype(dtype)
    seen = (
        frames if depth == 1 else np.stack([frames[start:][: EPISODE + 1] for start in range(depth)], axis=2)
    )
    step = np.arange(EPISODE)[:, None].repeat(NUM_ENVS, 1)
    return {
        ("observation",): seen[:-1],
        ("next_observation",): seen[1:],
        ("action",): step,
        ("reward",): step.astype(np.float32),
        ("first",): step == 0,
        ("terminated",): step == EPISODE - 1,
        ("truncated",): step < 0,
        ("valid",): step >= 0,
    }
