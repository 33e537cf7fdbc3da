"""Made-up experience in which every value is unique, kept in plain lists."""

import itertools

import numpy as np
from hypothesis import strategies as st

from rl_lightning.data.replay.buffer import Replay
from rl_lightning.data.replay.stacks import Stack

GAMMA = 0.9
GOALS = [("observation", "desired_goal"), ("next_observation", "desired_goal")]


class Judge:
    """Reaching the goal pays 1, and ends the episode if the goal is even."""

    def reward(self, achieved, desired):
        return (achieved == desired)[..., 0].astype(np.float32)

    def terminated(self, achieved, desired):
        return ((achieved == desired) & (desired % 2 == 0))[..., 0]


class Stream:
    """
    Args:
        hole_rate: of rows that are not valid.
        jump_rate: of steps at which the stack of frames is replaced whole.
    """

    def __init__(self, seed, num_envs, stack=None, end_rate=0.0, hole_rate=0.0, jump_rate=0.0):
        self.generator = np.random.default_rng(seed)
        self.num_envs, self.stack = num_envs, stack
        self.end_rate, self.hole_rate, self.jump_rate = end_rate, hole_rate, jump_rate
        self.stacks = {("observation", "pixels"): stack} if stack else {}
        self.values, self.actions = itertools.count(1), itertools.count(1)
        self.steps = [[] for _ in range(num_envs)]
        self.now = [self.observe(None) for _ in range(num_envs)]
        self.first = [seed % 2 == 0] * num_envs  # With staggered starts, the first row is in mid-episode.

    def fields(self):
        step = self.make_step(self.now[0], self.now[0], 0, False)
        return {
            key: (np.shape(value), np.asarray(value).dtype)
            for key, value in step.items()
            if not key[0].startswith("next_") and key != ("valid",)
        }

    def observe(self, before):
        depth, width, is_last_axis = self.stack or (1, 1, False)
        frames = [np.arange(2 * width) + 100 * next(self.values) for _ in range(depth)]
        if before is not None and self.generator.random() >= self.jump_rate:
            frames = [*before["frames"][1:], frames[0]]
        shape, axis = ((2, width), -1) if is_last_axis else ((width, 2), 0)
        return {
            "frames": frames,
            "pixels": np.concatenate([frame.reshape(shape) for frame in frames], axis),
            "achieved_goal": np.array([next(self.values)]),
            "desired_goal": np.array([-next(self.values)]) if before is None else before["desired_goal"],
            "mask": self.generator.random(5) < 0.5,
        }

    def make_step(self, now, then, action, first, ends=(False, False), valid=True):
        step = {
            ("action",): action,
            ("reward",): np.float32(self.generator.normal()),
            ("state", "hidden"): np.full(2, action, np.float32),
            ("first",): first,
            ("terminated",): ends[0],
            ("truncated",): ends[1],
            ("valid",): valid,
        }
        for prefix, seen in (("", now), ("next_", then)):
            step[f"{prefix}action_mask",] = seen["mask"]
            for name in ("pixels", "achieved_goal", "desired_goal"):
                step[f"{prefix}observation", name] = seen[name]
        return step

    def step(self, env):
        if self.generator.random() < self.hole_rate:
            return self.make_step(self.observe(None), self.observe(None), -1, True, valid=False)
        ends = (False, False)
        if self.generator.random() < self.end_rate:
            ends = [(True, False), (False, True), (True, True)][self.generator.integers(3)]
        then = self.observe(self.now[env])
        step = self.make_step(self.now[env], then, next(self.actions), self.first[env], ends)
        self.steps[env].append(step)
        self.now[env], self.first[env] = self.observe(None) if any(ends) else then, any(ends)
        return step

    def collect(self, length):
        rows = [[self.step(env) for env in range(self.num_envs)] for _ in range(length)]
        return {key: np.array([[step[key] for step in row] for row in rows]) for key in rows[0][0]}

    def episode_before(self, env, number, goal=None):
        start = number
        while start and not self.steps[env][start]["first",]:
            start -= 1
        return [relabelled(step, goal) for step in self.steps[env][start:number]]

    def rest_of_episode(self, env, number, goal=None):
        """From a step on, as it would have gone under `goal`, which must be its own or one reached later."""
        steps = until_end(self.steps[env][number:])
        if goal is not None:
            allowed = [steps[0][GOALS[0]], *(step["next_observation", "achieved_goal"] for step in steps)]
            assert any(np.array_equal(goal, each) for each in allowed)
        return until_end([relabelled(step, goal) for step in steps])


def until_end(steps):
    ends = [index + 1 for index, step in enumerate(steps) if step["terminated",] or step["truncated",]]
    return steps[: ends[0]] if ends else steps


def relabelled(step, goal):
    if goal is None or np.array_equal(goal, step[GOALS[0]]):
        return step
    achieved = step["next_observation", "achieved_goal"]
    return (
        step
        | dict.fromkeys(GOALS, goal)
        | {
            ("reward",): Judge().reward(achieved, goal),
            ("terminated",): step["terminated",] or bool(Judge().terminated(achieved, goal)),
        }
    )


streams = st.builds(
    Stream,
    seed=st.integers(0, 10**6),
    num_envs=st.integers(1, 3),
    stack=st.sampled_from([None, Stack(2, 1), Stack(4, 1), Stack(3, 2), Stack(3, 2, is_last_axis=True)]),
    end_rate=st.sampled_from([0.0, 0.05, 0.3, 1.0]),
    hole_rate=st.sampled_from([0.0, 0.3]),
    jump_rate=st.sampled_from([0.0, 0.2]),
)
alphas = st.sampled_from([None, 0.7])


def make(stream, capacity=64, **options):
    return Replay(
        stream.fields(),
        num_envs=stream.num_envs,
        capacity=capacity,
        gamma=GAMMA,
        stacks=stream.stacks,
        **options,
    )
