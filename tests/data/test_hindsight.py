"""Hindsight gives `compute_reward` the step's own `info`."""

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rl_lightning import Addon, SamplerDataModule, TD3Module, collect
from rl_lightning.callbacks import Snapshot
from rl_lightning.core.contracts import PACKED_INFO
from rl_lightning.envs.packed_info import InfoPacker
from rl_lightning.envs.tasks import Point
from tests.support.helpers import KeepReplay, fit, trainer


class Walled(Point):
    """Shows its step. Late steps cost 10, which only a key that earlier ones lack tells."""

    def __init__(self):
        super().__init__(length=20)

    def _observe(self):
        return super()._observe() | {"observation": np.full(2, self._step / 20, np.float32)}

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        info = {"picture": np.zeros(9999)} | ({"hit": {"what": "wall"}} if self._step > 10 else {})
        return observation, self.compute_reward(self._place, self._goal, info), *ends, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        has_hit = isinstance(info, dict) and info.get("hit", {}).get("what") == "wall"
        return super().compute_reward(achieved_goal, desired_goal, {}) - 10 * has_hit


class WalledBatches(Walled):
    def compute_reward(self, achieved_goal, desired_goal, info):
        hits = np.array(["hit" in each for each in info]) if isinstance(info, np.ndarray) else "hit" in info
        return Point.compute_reward(self, achieved_goal, desired_goal, {}) - 10 * hits


class Watch(Addon):
    def __init__(self):
        super().__init__()
        self.batches = []

    def transform_minibatch(self, batch):
        self.batches.append(batch.clone())
        return batch


def watched():
    return TD3Module(addons=[Watch()], compiled=False, hidden_sizes=[8])


def walled_data(env=Walled, **settings):
    return SamplerDataModule(env, **{"hindsight": True, "warmup_steps": 80, "total_steps": 84} | settings)


def share_of_reached_goals(module):
    """Having checked every reward that it was shown."""
    batch = torch.cat(module.addons[0].batches, 1)[0]
    after = batch["next_observation"]
    has_reached = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1) < 0.05
    has_hit = after["observation"][:, 0] > 0.51
    assert torch.equal(batch["reward"], has_reached.float() - 1 - 10 * has_hit)
    assert has_hit.any()
    return has_reached.float().mean()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Walled, {}),
        (WalledBatches, {"sampler": "batched", "num_workers": 1}),
        (lambda: VectorWrapper(SyncVectorEnv([Walled] * 2)), {}),
    ],
)
def test_a_penalty_in_info_survives_a_new_goal(env, settings):
    assert share_of_reached_goals(fit(watched(), walled_data(env, **settings))) > 0.05


@pytest.mark.parametrize("had_hindsight", [True, False])
def test_saved_replay_keeps_info_and_steps_without_it_keep_their_goals(had_hindsight):
    data = walled_data(hindsight=had_hindsight, seed=0)
    fit(watched(), data, Snapshot(dirpath="run", replay=True))
    resumed, data = watched(), walled_data(total_steps=88, seed=0)
    trainer(keep := KeepReplay()).fit(resumed, data, ckpt_path="run/last.ckpt")
    assert len(keep.replay) == 88
    assert (share_of_reached_goals(resumed) > 0.1) == had_hindsight


def test_prefilled_steps_keep_their_penalties():
    collect("set", env=Walled, steps=80, seed=0)
    share_of_reached_goals(fit(watched(), walled_data(prefill="set", warmup_steps=0, total_steps=4)))


def test_nothing_is_kept_for_a_rule_that_ignores_info():
    fit(watched(), walled_data(Point), keep := KeepReplay())
    assert PACKED_INFO not in keep.replay.fields


def test_packed_info_comes_back_as_it_was_or_says_what_was_lost():
    packer, row = InfoPacker(512, frozenset(["absent"])), np.ones(512, np.uint8)
    info = {"cell": (1, 2), 3: [None, "é", {"tuple": -np.inf}], "flag": np.True_}
    packer.pack(info | {"force": np.eye(2, dtype="f")}, row)
    back = packer.unpack(row)
    assert back.pop("force").tolist() == [[1, 0], [0, 1]] and back == info
    packer.pack(info | {"simulator": object()}, row)
    assert packer.unpack(row)["cell"] == (1, 2) and packer.unpack(row).get("absent") is None
    with pytest.raises(ValueError, match=r"reads info\['simulator'\]"):
        packer.unpack(row).get("simulator")
