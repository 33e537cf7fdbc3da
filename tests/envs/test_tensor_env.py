"""`TensorEnv` as a Gymnasium env, the four that are shipped, and what is said of a faulty one."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from rl_lightning import TensorEnv
from rl_lightning.envs.tensors import classic
from rl_lightning.envs.tensors.pure import PureBatch
from tests.support.helpers import collect, fit, small_data, small_ppo
from tests.support.tensor_envs import Countdown, Slippery

CLASSIC = [classic.CartPole, classic.Pendulum, classic.Acrobot, classic.MountainCar]
each_classic = pytest.mark.parametrize("kind", CLASSIC)


def pumping(kind, observation, space):
    """Half the time, an action that reaches the walls, the speed limits and the goals."""
    if space.np_random.random() < 0.2 or kind is classic.CartPole:
        return space.sample()
    speed = observation[-1]
    return np.float32([2 * np.sign(speed)]) if kind is classic.Pendulum else 2 * int(speed > 0)


@each_classic
def test_each_step_is_gymnasiums(kind):
    theirs, ours = gymnasium.make(kind.original), kind()
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    theirs.action_space.seed(0)
    observation, _ = theirs.reset(seed=0)
    rows = []
    for _ in range(2000):
        state, action = np.array(theirs.unwrapped.state), pumping(kind, observation, theirs.action_space)
        observation, reward, terminated, truncated, _ = theirs.step(action)
        rows.append((state, action, observation, reward, terminated))
        if terminated or truncated:
            observation, _ = theirs.reset()
    states, actions, observations, rewards, ends = map(np.array, zip(*rows, strict=True))
    assert ends.any() != (kind is classic.Pendulum)
    for dtype, tolerance in ((torch.float64, 1e-6), (torch.float32, 2e-4)):
        state, reward, terminated = ours.transition(torch.tensor(states, dtype=dtype), torch.tensor(actions))
        np.testing.assert_allclose(ours.observation(state), observations, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(reward, rewards, rtol=tolerance, atol=tolerance)
        assert terminated.tolist() == ends.tolist()


@each_classic
def test_episodes_start_as_gymnasiums_do(kind):
    theirs = gymnasium.make(kind.original).unwrapped
    starts = np.array([(theirs.reset(seed=seed), theirs.state)[1] for seed in range(2000)])
    shares, spread = [0, 0.25, 0.5, 0.75, 1], np.ptp(starts, axis=0)
    gaps = np.quantile(kind().initial(2000), shares, axis=0) - np.quantile(starts, shares, axis=0)
    assert (np.abs(gaps) <= 0.05 * spread).all()


@pytest.mark.parametrize("kind", [*CLASSIC, Countdown, Slippery])
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|spec)")
def test_it_is_a_gymnasium_env(kind):
    before = torch.get_rng_state()
    check_env(kind(), skip_render_check=True)
    assert torch.equal(torch.get_rng_state(), before)


@each_classic
def test_it_is_drawn_as_gymnasiums_is(kind):
    theirs, ours = gymnasium.make(kind.original, render_mode="rgb_array").unwrapped, kind("rgb_array")
    theirs.reset(seed=0)
    assert np.array_equal(ours.picture(torch.tensor(theirs.state)), theirs.render())
    ours.reset(seed=0)
    assert ours.render().shape == theirs.render().shape


def test_one_env_has_its_time_limit_and_info():
    env = Countdown()
    seed = next(seed for seed in range(99) if env.reset(seed=seed)[0][0] > 0.8)
    steps = [env.step(-1) for _ in range(5)]
    assert [step[1:] for step in steps] == [(age, False, age == 5, {"cost": 1}) for age in range(1, 6)]
    assert env.reset(seed=seed)[0][0] == steps[0][0][0] != env.reset()[0][0]


@pytest.mark.parametrize("limit", [3, 300])
def test_the_time_limit_of_an_id_can_be_changed(limit):
    settings = {"env_kwargs": {"max_episode_steps": limit}, "rollout_steps": limit, "total_steps": 2 * limit}
    batch = collect("rl_lightning/TensorPendulum-v0", small_ppo(n_epochs=1, batch_size=None), **settings)
    assert batch["truncated"].sum(1).tolist() == [0] * (limit - 1) + [2]


def test_a_state_may_be_changed_in_place_and_shown_as_it_is():
    class Swapping(TensorEnv):
        observation_space, action_space, max_episode_steps = spaces.Box(0, 9, ()), spaces.Discrete(2), 3

        def initial(self, n):
            return {"a": torch.zeros(n), "b": torch.full((n,), 5.0)}

        def transition(self, state, action):
            return {"a": state["b"], "b": state["a"].add_(1)}, state["b"], action < 0

        def observation(self, state):
            return state["a"]

    batch = PureBatch(Swapping(), 1, most_steps=4)
    batch.reset(0)
    batch.draw_starts(4)
    steps = [batch.step([torch.zeros(1, dtype=torch.int64)]) for _ in range(4)]
    seen = [
        (each.next_observation[0].item(), each.observation[0].item(), each.reward.item()) for each in steps
    ]
    assert seen == [(5, 5, 5), (1, 1, 1), (6, 0, 6), (5, 5, 5)]
    (env := Swapping()).reset()
    assert [env.step(0)[0] for _ in range(3)] == [5, 1, 6]


def spoiled(function, change):
    def method(self, *arguments):
        return change(getattr(Countdown, function)(self, *arguments))

    return type("Faulty", (Countdown,), {function: method})


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        ("initial", lambda state: state | {"name": torch.rand(3)}, r"state\['name'\].* each of 13 envs"),
        ("initial", lambda state: list(state.values()), "a tensor or a dict of tensors, not a list of 3"),
        ("initial", lambda state: state | {"last": state["last"].numpy()}, "returned a ndarray"),
        ("initial", lambda state: state | {"last": state["last"] / 0}, r"a NaN in state\['last'\]"),
        ("transition", lambda step: step[:2], r"\(state, reward, terminated\), not a tuple of 2"),
        ("transition", lambda step: (step[0], step[1][:, None], step[2]), r"reward .* \[13\].* \[13, 1\]"),
        ("transition", lambda step: (step[0], 1.0, step[2]), "the reward .* returned a float"),
        ("transition", lambda step: (step[0], step[1].squeeze(), step[2]), r"reward .* \[1\].* \[\]"),
        ("transition", lambda step: (step[0], step[1] / 0, step[2]), "an infinity as a reward"),
        ("transition", lambda step: (*step[:2], step[2].float()), "torch.bool, not torch.float32"),
        ("transition", lambda step: (step[0] | {"age": step[1]}, *step[1:]), "keeps its shape and dtype"),
        ("transition", lambda step: (step[0] | {"new": step[1]}, *step[1:]), "'new'.* `initial` has"),
        ("transition", lambda step: (step[0] | {"name": (-step[1]).sqrt()}, *step[1:]), "a NaN in state"),
        ("transition", lambda step: (*step[:3], {"cost": 1}), r"info\['cost'\]"),
        ("observation", lambda seen: seen.T, r"shape \[13, 3\].* shape \[3, 13\]"),
        ("observation", lambda seen: seen.log(), "a NaN or an infinity in the observation"),
    ],
)
def test_a_faulty_function_is_named_before_training(function, change, message):
    module = small_ppo()
    with pytest.raises(ValueError, match=rf"Faulty\.{function} .*{message}"):
        fit(module, small_data(spoiled(function, change)))
    assert module.spec is None


@pytest.mark.parametrize(
    ("space", "change", "message"),
    [
        (spaces.Discrete(9), lambda seen: seen[:, 1], "as torch.float32, but its space is Discrete"),
        (spaces.Discrete(2), lambda seen: seen[:, 1].long(), "a value outside its space"),
        (spaces.Box(0, 255, (3,), np.uint8), lambda seen: seen.long(), "as torch.int64"),
        (spaces.Dict(a=spaces.Discrete(2)), lambda seen: {"b": seen}, r"no observation\['a'\]"),
    ],
)
def test_an_observation_is_held_to_its_space(space, change, message):
    kind = spoiled("observation", change)
    kind.observation_space = space
    with pytest.raises(ValueError, match=rf"Faulty\.observation .*{message}"):
        fit(small_ppo(), small_data(kind))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", ["transition", "observation"])
def test_a_nan_that_comes_late_is_named_before_anything_is_learned_from_it(function, compiled):
    class Late(TensorEnv):
        observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

        def initial(self, n):
            return torch.zeros(n, 1)

        def transition(self, state, action):
            state = state + 1 + 0 * action
            if function == "transition":
                state = state + 0 * (20 - state).sqrt()
            return state, state[:, 0], state[:, 0] < 0

        def observation(self, state):
            return (20 - state).sqrt()

    module = small_ppo(compiled=compiled)
    with pytest.raises(ValueError, match=rf"Late\.{function} returned a NaN"):
        fit(module, small_data(Late))
    assert module.env_steps == 32 and all(weight.isfinite().all() for weight in module.parameters())


def test_what_is_left_undefined_is_named():
    class Spaceless(TensorEnv):
        pass

    with pytest.raises(ValueError, match="Spaceless needs an observation_space"):
        fit(small_ppo(), small_data(Spaceless))
    Spaceless.observation_space = Spaceless.action_space = spaces.Discrete(2)
    with pytest.raises(NotImplementedError, match="Spaceless must define initial"):
        fit(small_ppo(), small_data(Spaceless))
