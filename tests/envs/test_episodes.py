"""Episodes, spaces and the many things that an env may do."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from rl_lightning import load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.core.actions import ActionDecoder
from rl_lightning.core.specs import Spec
from rl_lightning.envs.tasks import Counter
from rl_lightning.nn.encoders import ConvEncoder
from tests.support.envs import AnySpaces, Game, Masked, clipped_lives
from tests.support.helpers import Batches, MemoryLogger, collect, fit, small_data, small_ppo

FIELDS = ("observation", "next_observation", "reward", "first", "terminated", "truncated")


def transitions(batch, env):
    rows = batch[:, env][batch["valid"][:, env]]
    return list(zip(*(rows[field].tolist() for field in FIELDS), strict=True))


def expected_transitions(label, length, time_limit, count):
    rows = []
    for index in range(count):
        episode, step = divmod(index, length)
        is_last = step == length - 1
        ends = (is_last and not time_limit, is_last and time_limit)
        rows.append(([label, episode, step], [label, episode, step + 1], 1.0, step == 0, *ends))
    return rows


COUNTERS = [lambda: Counter(3, label=0), lambda: Counter(7, label=1, time_limit=True)]


def counter_pair():
    made = itertools.chain(COUNTERS[:1], itertools.cycle(COUNTERS))  # The first is only looked at.
    return lambda: next(made)()


def assert_counts_right(batch):
    for env, (length, time_limit) in enumerate([(3, False), (7, True)]):
        rows = transitions(batch, env)
        assert len(rows) >= 14
        assert rows == expected_transitions(env, length, time_limit, len(rows))


def test_each_env_resets_at_its_own_end():
    batch = collect(counter_pair())
    assert batch["valid"].all()
    assert_counts_right(batch)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async"])
def test_every_autoreset_mode_gives_the_same_transitions(kind, mode):
    def make():
        env = (AsyncVectorEnv if kind == "async" else SyncVectorEnv)(
            COUNTERS, autoreset_mode=mode, copy=False
        )
        return VectorWrapper(env) if kind == "wrapped" else env

    seen, logger = Batches(), MemoryLogger()
    module = fit(None, small_data(make, num_envs=None), seen, Evaluation(episodes=4), logger=logger)
    batch = torch.cat(seen.batches)
    assert_counts_right(batch)
    assert module.env_steps == batch["valid"].sum()
    (row,) = (row for _, row in logger.rows if "train/return" in row)
    assert (row["train/length_min"], row["train/length_max"], row["train/return_max"]) == (3, 7, 7)
    assert list(logger.series("eval/return").values()) == [5]


def test_a_factory_is_asked_for_the_number_of_envs():
    batch = collect(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), num_envs=3, total_steps=300)
    ended = (batch["terminated"] | batch["truncated"])[:-1]
    assert batch.shape[1] == 3 and ended.any()
    assert torch.equal(~batch["valid"][1:], ended)


def test_wait_reset_leaves_holes_that_nothing_counts():
    seen = Batches()
    data = small_data(counter_pair(), wait_reset=True, rollout_steps=5, total_steps=50)
    module = fit(small_ppo(normalize_observations=True, recurrent=True), data, seen)
    assert seen.batches[0]["valid"].T.tolist() == [[True] * 3 + [False] * 2, [True] * 5]
    assert seen.batches[1]["valid"].T.tolist() == [[True] * 3 + [False] * 2, [True] * 2 + [False] * 3]
    batch = torch.cat(seen.batches)
    assert_counts_right(batch)
    moments = module.policy.encoder.inputs[0].moments
    assert module.env_steps == moments.count == batch["valid"].sum()
    assert moments.mean.tolist() == pytest.approx(batch["observation"][batch["valid"]].mean(0).tolist())


def test_decorrelated_envs_start_apart_and_the_head_start_is_not_counted():
    seen = Batches()
    data = small_data(lambda: Counter(1000), num_envs=8, max_decorrelation_steps=50, total_steps=128)
    assert fit(None, data, seen).env_steps == 128
    (batch,) = seen.batches
    steps = batch["observation"][0, :, 2]
    assert len(steps.unique()) > 4 and steps.max() <= 50
    assert torch.equal(batch["first"][0], steps == 0)


SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(4, dtype=np.int32),
    spaces.MultiDiscrete([[2, 3], [3, 3]], start=[[5, 0], [0, -2]], dtype=np.int16),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    spaces.Box(100, 101, (2, 3), np.float64),
    spaces.Box(-0.1, 0.3, (), np.float32),
    spaces.Box(-0.1, 0.3, (2,), np.float16),
    spaces.Box(np.array([0, -np.inf, 2], "f"), np.array([np.inf, np.inf, 2], "f")),
    spaces.Box(-3, 4, (2,), np.int8),
    spaces.Box(0, 9, (2,), np.uint16),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Tuple([spaces.Discrete(2)]),
    spaces.Dict(
        [
            ("z.y", spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Dict(keys=spaces.MultiBinary(2))])),
            ("shape", spaces.Discrete(3, start=7)),
            (4, spaces.MultiDiscrete([2, 5])),
        ]
    ),
]


@pytest.mark.parametrize("recurrent", [False, 4])
@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space)[:40])
def test_every_space_of_fixed_shape_works_from_training_to_prediction(space, recurrent):
    module = small_ppo(recurrent=recurrent, normalize_observations=True, n_epochs=1)
    data = small_data(lambda: AnySpaces(space, space), rollout_steps=4, total_steps=16)
    fit(module, data, Snapshot(dirpath="."), Evaluation(episodes=2))
    loaded = load("last.ckpt")
    assert loaded.spec.observation_space == loaded.spec.action_space == space
    assert space.contains(loaded.predict(space.sample(), deterministic=False)[0])
    batched = gymnasium.vector.utils.batch_space(space, 3)
    assert batched.contains(loaded.predict(batched.sample())[0])


@pytest.mark.parametrize(
    ("space", "is_convolved"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), True),
        (spaces.Box(0, 255, (40, 48, 3), np.uint8), True),
        (spaces.Box(0, 255, (2, 24, 24, 3), np.uint8), True),
        (spaces.Box(0, 255, (24, 24), np.uint8), True),
        (spaces.Box(0, 1, (10, 10, 4), np.bool_), True),
        (spaces.Box(0, 1, (3, 3, 2)), False),
        (spaces.Box(0, 1, (8, 17)), False),
    ],
    ids=str,
)
def test_the_encoder_follows_from_the_space(space, is_convolved):
    module = fit(small_ppo(n_epochs=1), small_data(lambda: AnySpaces(space), total_steps=32))
    assert any(isinstance(part, ConvEncoder) for part in module.modules()) == is_convolved


def test_a_bounded_box_is_reached_from_the_unit_range():
    box = spaces.Box(np.array([100, 0], "f"), np.array([200, np.inf], "f"))
    decoded = ActionDecoder(Spec(box, box).actions).batch([np.array([[-1, -3], [0.5, 3], [9, 0]], "f")])
    assert decoded.tolist() == [[100, 0], [175, 3], [200, 0]]


@pytest.mark.parametrize("role", ["observation", "action"])
@pytest.mark.parametrize(
    "part", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2))], ids=["text", "sequence"]
)
def test_a_space_of_no_fixed_shape_is_refused_by_name(role, part):
    space = spaces.Dict(mission=part, position=spaces.Discrete(2))
    with pytest.raises(ValueError, match=rf"{role} space\['mission'\] is {type(part).__name__}"):
        fit(None, small_data(AnySpaces, env_kwargs={f"{role}_space": space}))


class Untidy(Counter):
    """Shares one observation array among all its copies, edits actions, and returns odd types."""

    shared = np.zeros(3)

    def __init__(self):
        super().__init__(3, label=0)
        self.action_space = spaces.Box(-100, 100, (1,))
        self.kept = []

    def _observe(self):
        self.shared[:] = super()._observe()
        return self.shared

    def step(self, action):
        assert all(kept[0] == 77 for kept in self.kept), "an earlier action's array was reused"
        action[0] = 77
        self.kept.append(action)
        observation, _, terminated, _, _ = super().step(0)
        reward = [1, np.float32(1), np.ones(1), np.ones(()), True, torch.ones(())][len(self.kept) % 6]
        info = {"text": "a", "array": np.ones(2), 3: 4, "nan": math.nan, "episode": 2, "flag": np.True_}
        return observation if terminated else list(observation), reward, np.bool_(terminated), 0, info


def test_an_env_may_do_as_it_likes_with_its_arrays():
    seen, logger = Batches(), MemoryLogger()
    fit(None, small_data(Untidy), seen, logger=logger)
    batch = torch.cat(seen.batches)
    assert transitions(batch, 0) == transitions(batch, 1) == expected_transitions(0, 3, False, 32)
    assert batch["action"].abs().max() < 10
    logged = {name: value for name, value in logger.rows[0][1].items() if name.startswith("info/")}
    assert logged == {
        f"info/{when}{key}": value
        for when in ("", "final/")
        for key, value in [(3, 4), ("episode", 2), ("flag", 1)]
    }


def clipped_vector():
    return gymnasium.wrappers.vector.ClipReward(SyncVectorEnv([Game, Game]), -1, 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (clipped_lives, {"env_kwargs": {"record": True}, "wait_reset": True}),
        (clipped_lives, {"env_kwargs": {"record": True}}),
        (lambda: SyncVectorEnv([lambda: clipped_lives(record=True)] * 2), {}),
        (clipped_vector, {}),
    ],
)
def test_three_lives_of_100_with_clipped_rewards_are_reported_as_300(env, settings):
    seen, logger = Batches(), MemoryLogger()
    fit(None, small_data(env, **settings), seen, Evaluation(episodes=3), logger=logger)
    assert seen.batches[0]["reward"].max() == 1
    for name, value in {"train/return": 300, "train/length": 6, "eval/return": 300, "eval/length": 6}.items():
        assert set(logger.series(name).values()) == {value}


@pytest.mark.parametrize(
    "env",
    [
        Masked,
        *(
            lambda mode=mode: VectorWrapper(SyncVectorEnv([Masked] * 2, autoreset_mode=mode))
            for mode in AutoresetMode
        ),
    ],
)
def test_masks_bind_sampling_learning_evaluation_and_prediction(env):
    seen = Batches()
    module = fit(None, small_data(env), seen, Evaluation())
    rows = seen.batches[0][seen.batches[0]["valid"]]
    assert (rows["action_mask"].sum(-1) == 2).all()
    assert rows["log_prob"].exp().tolist() == pytest.approx([0.5] * len(rows), abs=0.05)
    assert 0.6 < module.step_metrics["train/entropy"] <= math.log(2) + 1e-6
    assert module.predict(np.zeros(3), action_mask=[0, 0, 0, 1, 0])[0] == 13
    assert module.predict(np.zeros((2, 3)), action_mask=np.eye(5)[[4, 0]])[0].tolist() == [14, 10]


def test_masks_in_the_forms_of_nested_spaces():
    actions = spaces.Dict(
        a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1), c=spaces.MultiBinary(3), d=spaces.Discrete(2)
    )
    read = Spec(actions, actions).masks
    mask = {"a": (np.array([1, 0]), np.array([0, 1, 1])), "b": None, "c": np.array([0, 1, 2]), "d": None}
    flat = [1, 0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1]
    assert read(mask).tolist() == read(np.array(flat)).tolist() == flat
    for change, message in [
        ({"d": [0, 0]}, "allows no action"),
        ({"d": [1]}, "12 entries"),
        ({"c": [True] * 3}, "ambiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(mask | change)


def spoil_third_env(spoil):
    made = itertools.count(-1)

    class Spoilt(Counter):
        def __init__(self):
            super().__init__()
            self.is_spoilt = next(made) == 2

        def step(self, action):
            result = super().step(action)
            return spoil(*result) if self.is_spoilt and self._episode == 4 else result

    return Spoilt


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, *rest: (o * np.nan, *rest), "a NaN or an infinity in its observation"),
        (lambda o, *rest: (o[:1], *rest), r"shape is \(1,\), not \(3,\)"),
        (lambda o, *rest: (None, *rest), r"shape is \(\)"),
        (lambda o, r, *rest: (o, math.nan, *rest), "a reward of NaN"),
        (lambda o, r, *rest: (o, np.ones(2), *rest), "one number as the reward"),
        (lambda o, r, done, _, info: (o, r, done, info), "terminated, truncated"),
    ],
)
def test_a_bad_step_is_named_before_it_reaches_a_normaliser_or_a_snapshot(spoil, message):
    module = small_ppo(normalize_observations=True, normalize_rewards=True)
    data = small_data(spoil_third_env(spoil), num_envs=4, total_steps=999, steps_per_epoch=64)
    with pytest.raises(ValueError, match=f"Env 2 .*{message}"):
        fit(module, data, Snapshot(dirpath="."))
    assert load("last.ckpt").env_steps == 64
    assert all(buffer.isfinite().all() for buffer in module.buffers())


def test_legacy_gym_envs_of_both_signatures():
    import gym

    class Old(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, np.inf, (3,)), gym.spaces.Discrete(2)

        def __init__(self):
            self.counter = Counter(3, time_limit=True)

        def seed(self, seed):
            self.counter.np_random = np.random.default_rng(seed)

        def reset(self):
            return self.counter.reset()[0]

        def step(self, action):
            observation, reward, _, done, _ = self.counter.step(action)
            return observation, reward, done, {"TimeLimit.truncated": True} if done else {}

    batch = collect(Old)
    labels = batch["observation"][0, :, 0].tolist()
    assert transitions(batch, 0) == expected_transitions(labels[0], 3, True, 32)
    assert labels == collect(Old)["observation"][0, :, 0].tolist() and labels[0] != labels[1]

    newer = collect(lambda: gym.make("CartPole-v1", disable_env_checker=True))
    assert torch.equal(newer["observation"], collect("CartPole-v1")["observation"])


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        ("CartPol-v1", ValueError, "Did you mean 'CartPole-v1'"),
        ("CartPole-v7", ValueError, "no env 'CartPole-v7'"),
        (lambda: None, TypeError, "lacks step"),
        (Counter(), TypeError, "Pass `lambda"),
        (7, TypeError, "a Gymnasium id"),
    ],
)
def test_a_bad_env_is_refused(env, error, message):
    with pytest.raises(error, match=message):
        fit(None, small_data(env))


@pytest.mark.parametrize(
    ("settings", "message"), [({"num_envs": 3}, "no multiple"), ({"wait_reset": True}, "single env")]
)
def test_what_a_vector_env_cannot_do_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(None, small_data(lambda: gymnasium.make_vec("CartPole-v1", 2), **settings))
