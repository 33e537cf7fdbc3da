"""Envs as users write them: their masks, shared objects, dtypes, wrappers, old APIs and infos."""

import contextlib
import itertools

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FlattenObservation, NormalizeObservation, TimeLimit

from rl_lightning.callbacks import Evaluation
from rl_lightning.envs.group_factory import open_envs
from rl_lightning.envs.info import InfoTotals
from rl_lightning.envs.macro_steps import MacroSteps
from rl_lightning.envs.maker import EnvMaker
from rl_lightning.envs.tasks import Counter
from rl_lightning.training.lightning.metrics import InfoColumns
from tests.support.envs import AnySpaces
from tests.support.helpers import MemoryLogger, fit, small_data, small_ppo, trainer


def stepped(make, steps=9, action=lambda envs: envs.action_mask.argmax(-1)):
    """Yields the group after each step."""
    with contextlib.closing(open_envs(EnvMaker(make), 2)) as envs:
        envs.reset([0, 1])
        for _ in range(steps):
            envs.step([action(envs)])
            yield envs


def vectorised(make):
    forms = [
        lambda m=mode: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=m)) for mode in AutoresetMode
    ]
    return [make, *forms, lambda: AsyncVectorEnv([make] * 2)]


class Turns(Counter):
    """Allows one action, which moves on with each step."""

    def __init__(self):
        super().__init__(3, time_limit=True)
        self.action_space = spaces.Discrete(4)

    def allowed(self):
        return np.arange(4) == (self._step + 1) % 4

    def step(self, action):
        assert self.allowed()[action], "a forbidden action was sent"
        return super().step(0)


class ByMethod(Turns):
    def action_masks(self):
        return self.allowed().tolist()


class InObservation(gymnasium.ObservationWrapper):
    def __init__(self, size=4):
        super().__init__(Turns())
        self.observation_space = spaces.Dict(
            own=self.observation_space, action_mask=spaces.Box(0, 1, (size,))
        )

    def observation(self, observation):
        return {
            "own": observation,
            "action_mask": np.resize(self.env.allowed(), self.observation_space["action_mask"].shape),
        }


class VectorMasks(VectorWrapper):
    def action_masks(self):
        return np.stack(self.env.call("allowed"))


MASKED = [*vectorised(lambda: TimeLimit(ByMethod(), 9)), *vectorised(InObservation)]


@pytest.mark.parametrize("make", [*MASKED, lambda: VectorMasks(SyncVectorEnv([Turns] * 2))])
def test_masks_come_from_a_method_or_the_observation_also_at_a_time_limit(make):
    at_limits = []
    for envs in stepped(make):
        at_limits += envs.next_action_mask[envs.truncated].tolist()
        assert envs.take_statistics().saw_masks
    assert at_limits and all(mask == [True, False, False, False] for mask in at_limits)


@pytest.mark.parametrize(("env", "settings"), [(ByMethod, {"num_workers": 1}), (InObservation, {})])
def test_those_masks_bind_training_and_evaluation(env, settings):
    assert fit(None, small_data(env, **settings), Evaluation(episodes=2)).saw_masks


@pytest.mark.parametrize(
    "make",
    [
        lambda: InObservation(size=5),
        lambda: MacroSteps(ByMethod(), lambda env, *_: [env.allowed().argmax()], spaces.Discrete(4)),
    ],
)
def test_a_mask_for_other_actions_is_not_used(make):
    for envs in stepped(make, 1, lambda _: np.ones(2, np.int64)):
        assert envs.action_mask.all() and not envs.take_statistics().saw_masks


@pytest.mark.parametrize(
    ("wrap", "settings", "callbacks"),
    [
        (lambda env: env, {}, []),
        (lambda env: TimeLimit(env, 9), {}, []),
        (lambda env: SyncVectorEnv([lambda: env] * 2), {}, []),
        (lambda env: env, {"num_envs": 1}, [Evaluation(episodes=1)]),
    ],
)
def test_one_object_in_two_places_is_refused_at_once(wrap, settings, callbacks):
    shared, module = Counter(), small_ppo()
    with pytest.raises(ValueError, match="same Counter object twice"):
        fit(module, small_data(lambda: wrap(shared), **settings), *callbacks)
    assert module.env_steps <= 16
    assert fit(None, small_data(lambda: shared, num_envs=1)).trainer.callback_metrics["train/return"] == 5


def spoilt(space, good, bad):
    class Spoilt(AnySpaces):
        def reset(self, **settings):
            return good, super().reset(**settings)[1]

        def step(self, action):
            _, *rest = super().step(action)
            return bad if self.steps == 2 else good, *rest

    return lambda: Spoilt(space)


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.full(2, 255.0), np.full(2, 0.7)),
        (spaces.Box(0, 255, (2,), np.uint8), np.full(2, 3), np.full(2, 256)),
        (spaces.Box(0, 9, (1,), np.int16), [3], [40_000]),
        (spaces.Box(0, 1, (1,), np.bool_), np.ones(1), np.full(1, 0.5)),
        (spaces.MultiBinary(1), [True], [np.nan]),
        (spaces.Discrete(3), 2.0, 1.5),
    ],
)
def test_values_that_the_dtype_cannot_hold_are_refused_at_any_step(space, good, bad):
    make = spoilt(space, good, bad)
    run = stepped(make)
    assert (next(run).observation[0] == good).all()
    with pytest.raises(ValueError, match=f"{space.dtype} cannot hold"):
        next(run)


@pytest.mark.filterwarnings("ignore")
def test_an_async_vector_env_does_not_hide_such_values():
    make = spoilt(spaces.Box(0, 255, (2,), np.uint8), np.ones(2, np.uint8), np.full(2, 0.7))
    with pytest.raises(ValueError, match=r"uint8 cannot hold 0\.7"):
        list(stepped(lambda: AsyncVectorEnv([make] * 2)))


class Centre(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = 0.0, 0

    def observation(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count
        return observation - self.mean


@pytest.mark.parametrize(
    "env",
    [
        lambda: TimeLimit(NormalizeObservation(Counter()), 9),
        lambda: Centre(Counter()),
        lambda: gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter] * 2)),
        lambda: AsyncVectorEnv([lambda: NormalizeObservation(Counter())] * 2),
    ],
)
def test_running_statistics_in_a_wrapper_are_refused_in_evaluation(env):
    module = small_ppo()
    with pytest.raises(ValueError, match="normalize_observations=True"):
        fit(module, small_data(env), Evaluation())
    assert module.env_steps == 0
    fit(module, small_data(env))
    with pytest.raises(ValueError, match="normalize_observations=True"):
        trainer().validate(module, small_data(env))


def test_frozen_statistics_and_those_of_rewards_are_evaluated():
    def make():
        env = NormalizeObservation(gymnasium.wrappers.NormalizeReward(Counter()))
        env.update_running_mean = False
        return env

    assert fit(None, small_data(make), Evaluation()).trainer.callback_metrics["eval/return"] == 5


class OldReset(Counter):
    def reset(self):
        return super().reset()[0]


class OldStep(Counter):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class OldReturn(Counter):
    def reset(self, **settings):
        return super().reset(**settings)[0]


class OldSpaces(Counter):
    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = gym.spaces.Box(0, np.inf, (3,)), gym.spaces.Discrete(2)


@pytest.mark.parametrize("env", [OldReset, OldSpaces, type("Both", (OldReset, OldStep), {})])
def test_a_half_migrated_env_works(env):
    assert fit(None, small_data(env)).trainer.callback_metrics["train/return"] == 5


@pytest.mark.parametrize(
    "make",
    [
        OldStep,
        OldReturn,
        lambda: TimeLimit(OldStep(), 9),
        lambda: TimeLimit(OldReset(), 9),
        lambda: FlattenObservation(OldReturn()),
        lambda: VectorWrapper(SyncVectorEnv([OldStep] * 2)),
    ],
)
def test_or_is_told_so(make):
    with pytest.raises(ValueError, match="half migrated from the old gym API"):
        list(stepped(make))


class Chatty(Counter):
    orders = itertools.count()

    def __init__(self):
        super().__init__(4)
        self.parts = {"speed": {}, "name": "text"}

    def step(self, action):
        *rest, _ = super().step(action)
        self.parts["speed"]["x"] = self._step
        return *rest, {"parts": self.parts, f"order {next(self.orders)}": 1}


@pytest.mark.parametrize("env", vectorised(Chatty)[:3:2])
def test_nested_info_is_logged_and_keys_that_never_repeat_are_not(env):
    data, logger = small_data(env, total_steps=640, steps_per_epoch=128), MemoryLogger()
    fit(small_ppo(n_epochs=1), data, Evaluation(episodes=20), logger=logger)
    for prefix in ("", "eval/"):
        assert set(logger.series(f"{prefix}info/parts/speed/x").values()) == {2.5}
        assert set(logger.series(f"{prefix}info/final/parts/speed/x").values()) == {4}
    assert len({name for _, row in logger.rows for name in row if "order" in name}) <= 100


def test_a_rare_key_gets_its_column_among_endless_new_ones():
    totals, columns, logged = InfoTotals(), InfoColumns(), set()
    for row in range(20):
        for step in range(300):
            totals.add({f"at {row} {step}": 1} | ({"crash": 1} if row > 9 and not step else {}))
        logged |= columns.means(totals.take(), 300).keys()
    assert logged == {"info/crash"}
