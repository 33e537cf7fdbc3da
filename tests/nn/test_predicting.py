"""A deployed policy gets all that it was trained with, or refuses to act."""

from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import (
    A2CModule,
    DQNModule,
    OfflineDataModule,
    OptionCriticModule,
    PlayerObserverModule,
    PPOModule,
    SamplerDataModule,
    StateInference,
    collect,
    export,
    load,
)
from rl_lightning.callbacks import Evaluation, Snapshot
from tests.support.datasets import read
from tests.support.envs import AnySpaces
from tests.support.helpers import are_identical, fit, small_data, small_ppo, tensors, trainer
from tests.support.losses import built

TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
V1 = Path(__file__).parents[1] / "promises/v1"


def heeds_the_reward(module):
    observation = module.spec.observation_space.sample()
    state = module.predict(observation)[1]
    one, other = (module.predict(observation, state, reward=reward)[1] for reward in (0, 5))
    return not all(map(np.array_equal, one, other))


@pytest.mark.parametrize("is_asked", [None, True])
@pytest.mark.parametrize(
    ("module_class", "settings"),
    [
        (PPOModule, lambda: {"recurrent": 4}),
        (A2CModule, lambda: {"recurrent": 4}),
        (OptionCriticModule, lambda: {"recurrent": 4}),
        (PlayerObserverModule, lambda: {"recurrent": 4}),
        (PPOModule, lambda: {"addons": [StateInference(recurrent=4)]}),
    ],
)
def test_an_lstm_reads_the_reward_only_if_asked_and_then_needs_it(module_class, settings, is_asked):
    module = built(
        module_class.__name__,
        spaces.Box(-1, 1, (2,)),
        spaces.Discrete(2),
        reads_reward=is_asked,
        **settings(),
    )
    assert heeds_the_reward(module) == bool(is_asked)
    state = module.predict([0, 0])[1]
    module.predict([0, 0], state, episode_start=True)
    if is_asked:
        with pytest.raises(ValueError, match="pass reward="):
            module.predict([0, 0], state)
    else:
        module.predict([0, 0], state)


def test_a_stored_lstm_keeps_its_inputs_when_loaded_resumed_and_saved_again():
    old = V1 / "other-addons.ckpt"
    arguments = load(old).init_arguments
    assert heeds_the_reward(load(old))

    def new(**changes):
        return PPOModule(**load(old).init_arguments | changes)

    data = SamplerDataModule("rl_lightning/Opponent-v0", num_envs=2, rollout_steps=4, total_steps=128)
    trainer(Snapshot(dirpath="run")).fit(resumed := new(), data, ckpt_path=old)
    assert not arguments.get("reads_reward")
    assert heeds_the_reward(resumed) and heeds_the_reward(load("run/last.ckpt"))
    with pytest.raises(ValueError, match="trained with reads_reward=True"):
        trainer().fit(new(reads_reward=False), data, ckpt_path=old)


def test_a_new_lstm_stays_without_the_reward_in_its_checkpoint_and_its_export():
    fit(small_ppo(recurrent=4), small_data(), Snapshot(dirpath="run"))
    assert not heeds_the_reward(load("run/last.ckpt"))
    inputs, _ = export("run/last.ckpt", "policy.pt2")
    assert [port.name for port in inputs] == ["observation", "state", "episode_start"]


def test_reading_the_reward_needs_a_memory():
    with pytest.raises(ValueError, match="recurrent=True"):
        PPOModule(reads_reward=True)


def test_a_policy_that_was_trained_with_masks_needs_one_or_leave_to_do_without():
    fit(
        small_ppo(),
        small_data(TAXI),
        Snapshot(dirpath="run"),
    )
    module = load("run/last.ckpt")
    with pytest.raises(ValueError, match="action_mask=True"):
        module.predict(7)
    assert module.predict(7, action_mask=np.eye(6)[4])[0] == 4
    assert module.predict(7, action_mask=True)[0] == module.predict(7, action_mask=np.ones(6))[0]


def test_a_mask_in_the_observation_is_read_by_predict_and_by_the_export():
    observations = spaces.Dict(action_mask=spaces.MultiBinary(4), observation=spaces.Box(0, 1, (1,)))
    module = built("PPOModule", observations, spaces.Discrete(4))
    module.saw_masks = True
    batch = {"action_mask": np.eye(4, dtype=np.int8), "observation": np.zeros((4, 1), np.float32)}
    assert module.predict(batch)[0].tolist() == [0, 1, 2, 3]
    assert module.predict({name: rows[2] for name, rows in batch.items()}, deterministic=False)[0] == 2
    inputs, _ = export(module, "policy.pt2")
    assert len(inputs) == 2
    exported = torch.export.load("policy.pt2").module()
    assert exported(*map(torch.from_numpy, batch.values())).tolist() == [0, 1, 2, 3]


def test_stored_masks_are_learned_with_and_then_needed():
    collect("taxi", env=TAXI, episodes=1, seed=0)
    trainer().fit(module := DQNModule(hidden_sizes=[4]), OfflineDataModule("taxi", total_steps=2))
    with pytest.raises(ValueError, match="action_mask=True"):
        module.predict(7)


def test_stored_observations_that_hold_a_mask_give_it_to_the_batch():
    def env():
        space, masks = spaces.Dict(action_mask=spaces.MultiBinary(2)), np.eye(2, dtype=np.int8)
        plain = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(
            plain, lambda x: {"action_mask": masks[int(x[1] > 0)]}, space
        )

    collect("set", env=env, episodes=1, seed=0)
    with h5py.File("set/data/main_data.hdf5", "a") as file:
        del file["episode_0/infos/action_mask"]  # As others' data sets lack it.
    batch = read("set")
    for prefix in ("", "next_"):
        assert np.array_equal(batch[f"{prefix}action_mask"], batch[f"{prefix}observation/action_mask"])


def valve(most, dtype=np.float32):
    return lambda: gymnasium.wrappers.TimeLimit(
        AnySpaces(spaces.Box(0, 1, (1,)), spaces.Box(0, most, (1,), dtype)), 5
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda module, data: trainer().validate(module, data),
        lambda module, data: trainer().fit(module, data),
        lambda module, data: trainer().fit(small_ppo(), data, ckpt_path="run/last.ckpt"),
    ],
)
@pytest.mark.parametrize("other", [valve(10), valve(1, np.int64)])
def test_other_action_bounds_are_refused(use, other):
    module = fit(small_ppo(), small_data(valve(1)), Snapshot(dirpath="run"))
    with pytest.raises(ValueError, match=r"actions Box\(0.0, 1.0.*RescaleAction"):
        use(module, small_data(other, total_steps=128))


def test_validating_changes_nothing_in_a_module():
    module = fit(small_ppo(normalize_observations=True), small_data(valve(0.1)))
    weights, record = tensors(module), module.get_extra_state()
    data = SamplerDataModule(valve(0.1, np.float64), seed=5)
    trainer(Evaluation(episodes=1)).validate(module, data, verbose=False)
    assert are_identical(weights, module) and module.get_extra_state() == record
