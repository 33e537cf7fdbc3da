"""Sampling that overlaps with learning."""

import time

import pytest
import torch
from tensordict import TensorDict

from rl_lightning import A2CModule, DQNModule, PPOModule, SamplerDataModule
from rl_lightning.callbacks import AsyncThrottle
from tests.support.envs import Adjustable
from tests.support.helpers import (
    Batches,
    KeepReplay,
    MemoryLogger,
    are_identical,
    fit,
    leftovers,
    small_data,
    small_ppo,
)

PAUSE = 0.008


def paced_run(update_pause, env_pause):
    class Slow(DQNModule):
        def learn(self, batch):
            time.sleep(update_pause)
            super().learn(batch)

    logger, module = MemoryLogger(), Slow(batch_size=8, hidden_sizes=[8], compiled=True)
    pace = {"replay_ratio": 8, "warmup_steps": 32, "total_steps": 512, "steps_per_epoch": 128, "seed": 0}
    data = SamplerDataModule(Adjustable, env_kwargs={"pause": env_pause}, **pace)
    fit(module, data, AsyncThrottle(), logger=logger)
    return module, [row for _, row in logger.rows[1:]]


def test_the_ratio_is_met_whichever_side_is_slow_and_the_run_is_the_same():
    slow_learner, learner_rows = paced_run(PAUSE, 0)
    slow_env, env_rows = paced_run(0, PAUSE)
    for module, rows in ((slow_learner, learner_rows), (slow_env, env_rows)):
        assert (module.env_steps, module.updates) == (512, 512 - 32)
        assert {row["replay/ratio"] for row in rows} == {8}
        assert {row["async/policy_lag"] for row in rows} == {2 * 16}  # Two collections of 16 steps.
    assert are_identical(slow_learner, slow_env)
    assert learner_rows[0]["time/sampler_waiting_share"] > 0.5 > learner_rows[0]["time/waiting_share"]
    assert env_rows[0]["time/sampler_waiting_share"] < 0.5 < env_rows[0]["time/waiting_share"]
    assert not leftovers()


def test_the_warm_up_ends_at_its_step_although_collections_are_requested_early():
    class Stubborn(DQNModule):
        def build_networks(self, spec):
            super().build_networks(spec)
            for parameter in self.policy.parameters():
                parameter.data.zero_()

    module = Stubborn(learning_rate=0, exploration_initial_eps=0, exploration_final_eps=0)
    fit(
        module,
        small_data(num_envs=1, warmup_steps=48, total_steps=128),
        AsyncThrottle(),
        keep := KeepReplay(),
    )
    actions = keep.replay.storage.fields["action",][:128].reshape(-1, 16)
    assert actions.any(1).tolist() == [True] * 3 + [False] * 5 and len(keep.replay) == 128


def test_ppo_learns_while_the_next_rollout_is_collected_by_the_weights_before(tmp_path):
    class Stamping(Adjustable):
        steps = 0

        def step(self, action):
            self.steps += 1
            (tmp_path / f"step-{self.steps}").touch()
            return super().step(action)

    class Waiting(PPOModule):
        def learn(self, batch):
            deadline = time.monotonic() + 30
            while not (tmp_path / f"step-{min(self.env_steps + 32, 80)}").exists():
                assert time.monotonic() < deadline, "the worker does not go on while the learner trains"
            history.append(policy_weights(self))
            super().learn(batch)

    def policy_weights(module):
        return {name: value.clone() for name, value in module.policy.state_dict().items()}

    history, module = [], small_ppo(Waiting, learning_rate=0.1)
    fit(module, small_data(Stamping, num_envs=1, total_steps=80), AsyncThrottle(), seen := Batches())
    assert not (tmp_path / "step-81").exists()  # Nothing is collected beyond the budget.

    def log_probs(weights, batch):
        module.policy.load_state_dict(weights)
        features = module.policy.encoder(batch["observation"])
        return module.policy.distribution(features, batch["action_mask"]).log_prob(batch["action"])

    for index, batch in list(enumerate(seen.batches))[1:]:
        torch.testing.assert_close(batch["log_prob"], log_probs(history[index - 1], batch))
        assert not torch.allclose(batch["log_prob"], log_probs(history[index], batch))


@pytest.mark.parametrize(("is_async", "weights"), [(False, [1, 1]), (True, [0.5, 1])])
def test_a2c_weighs_a_stale_rollout_by_truncated_importance(is_async, weights):
    class Probe(A2CModule):
        def make_updates(self):
            super().make_updates()
            batch = TensorDict({"log_prob": torch.tensor([0.4, 0.1]).log(), "valid": [True, True]}, [2])
            now = torch.tensor([0.2, 0.3]).log().requires_grad_()
            loss = self.policy_losses(batch, now, torch.tensor([3.0, 5.0]))["policy"]
            (self.gradient,) = torch.autograd.grad(loss, now)
            self.trainer.should_stop = True

    module = fit(Probe(), small_data(), *[AsyncThrottle()] * is_async)
    assert module.gradient.tolist() == pytest.approx([-3 * weights[0] / 2, -5 * weights[1] / 2])


@pytest.mark.parametrize("settings", [{"sampler": "serial"}, {"num_workers": 0}])
def test_it_is_refused_without_workers(settings):
    with pytest.raises(ValueError, match="AsyncThrottle needs workers"):
        fit(None, small_data(**settings), AsyncThrottle())
