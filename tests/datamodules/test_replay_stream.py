"""From the envs through replay to a module's minibatches, and at what pace."""

import itertools
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torch.testing import assert_close

from rl_lightning import CategoricalDQNModule, DQNModule, R2D1Module, SACModule, SamplerDataModule, TD3Module
from rl_lightning.callbacks import Snapshot
from rl_lightning.datamodules.replay_stream import UpdateCounter
from rl_lightning.envs.tasks import Counter, Point
from tests.support.envs import AnySpaces, Masked, stacked_screens
from tests.support.helpers import KeepReplay, MemoryLogger, NormEncoder, fit, trainer


def spy(module_class, **settings):
    class Spy(module_class):
        def learn(self, batch):
            self.seen.append(batch.clone())
            self.steps_seen.append(self.env_steps)
            super().learn(batch)

    module = Spy(**{"batch_size": 16, "n_step": 1, "hidden_sizes": [8], "compiled": False} | settings)
    module.seen, module.steps_seen = [], []
    return module


def minibatches(module, env, **data):
    """All of a short run's, side by side."""
    usual = {"total_steps": 200, "warmup_steps": 100, "replay_ratio": 8, "seed": 0}
    return torch.cat(fit(module, SamplerDataModule(env, **usual | data)).seen, dim=1)


@pytest.mark.parametrize(
    ("num_envs", "rollout_steps", "ratio"),
    [(1, 1, 5), (8, 1, 0.3), (8, 1, 40), (8, 7, 0.3), (8, 7, 5), (3, 100, 0.3), (3, 100, 40)],
)
def test_the_ratio_and_the_warm_up_mean_the_same_for_any_envs(num_envs, rollout_steps, ratio):
    class Idle(DQNModule):
        def learn(self, batch):
            assert self.env_steps > 101

    logger, total = MemoryLogger(), 672 if num_envs * rollout_steps < 300 else 600
    sizes = {
        "num_envs": num_envs,
        "rollout_steps": rollout_steps,
        "total_steps": total,
        "steps_per_epoch": 250,
    }
    data = SamplerDataModule(Counter, warmup_steps=101, replay_ratio=ratio, **sizes)
    module = fit(Idle(batch_size=16, hidden_sizes=[], compiled=False), data, logger=logger)
    assert (module.env_steps, module.updates) == (total, (total - 101) * Fraction(str(ratio)) // 16)
    assert logger.series("replay/ratio")[total] == pytest.approx(ratio, abs=16 / (total - 101))


def test_no_update_is_lost_to_rounding():
    pace = UpdateCounter(ratio=0.7, warmup_steps=0, samples_per_update=7)
    due = [pace.add(1) or pace.take() for _ in range(1000)]
    assert due == ([0] * 9 + [1]) * 100


def test_a_sequence_counts_by_its_trained_length_and_updates_wait_for_a_whole_one():
    module = spy(R2D1Module, batch_size=2, sequence_length=10, burn_in=5, n_step=2)
    minibatches(module, lambda: Counter(1000), num_envs=1, rollout_steps=1, warmup_steps=0, replay_ratio=4)
    assert module.updates == 200 * 4 // 20
    assert module.steps_seen[:4] == [12, 12, 15, 20]


def test_each_collection_acts_with_the_latest_weights():
    class Flipping(DQNModule):
        def learn(self, batch):
            self.policy.head.per_action[0].bias.data[self.updates % 2] = 1e3 * (self.updates + 1)

    keep = KeepReplay()
    module = Flipping(hidden_sizes=[], exploration_initial_eps=0, exploration_final_eps=0, compiled=True)
    fit(module, SamplerDataModule(lambda: Counter(label=0), total_steps=40, warmup_steps=0), keep)
    assert keep.replay.storage.fields["action",][4:40].tolist() == ([0] * 4 + [1] * 4) * 4 + [0] * 4


def test_warm_up_and_policy_actions_are_stored_on_one_scale():
    class Echo(AnySpaces):
        def step(self, action):
            return action, *super().step(action)[1:]

    space = spaces.Box(10, 30, (1,))
    module = spy(TD3Module, exploration_noise=0, learning_rate=0)
    batch = minibatches(module, lambda: Echo(space, space), total_steps=400, warmup_steps=200)
    assert_close(20 + 10 * batch["action"], batch["next_observation"])
    by_policy = (batch["action"] - module.policy(batch["observation"])).abs() < 1e-5
    warm_up = batch["action"][~by_policy].unique()
    assert by_policy.any() and 180 < len(warm_up) <= 200
    assert warm_up.histc(4, -1, 1).min() > 30


def counters(mode):
    """Wrapped, since a bare SyncVectorEnv is taken apart."""
    makers = [lambda: Counter(3, label=0, time_limit=True), lambda: Counter(7, label=1)]
    return lambda: VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))


def mixed_counters():
    settings = itertools.cycle([(7, 1, False), (3, 0, True)])
    return lambda: Counter(*next(settings))


@pytest.mark.parametrize(
    ("env", "data"),
    [*((counters(mode), {}) for mode in AutoresetMode), (mixed_counters(), {"wait_reset": True})],
)
def test_n_step_transitions_end_with_their_episodes_however_envs_reset(env, data):
    module = spy(DQNModule, n_step=3, gamma=0.9)
    batch = minibatches(module, env, num_envs=2, rollout_steps=10, replay_capacity=60, **data)[0]
    (label, episode, step), (next_label, next_episode, next_step) = (
        batch["observation"].T,
        batch["next_observation"].T,
    )
    assert torch.equal(label, next_label) and torch.equal(episode, next_episode)
    steps, is_last = next_step - step, next_step == 3 + 4 * label
    assert steps.unique().tolist() == [1, 2, 3] and ((steps == 3) | is_last).float().mean() > 0.9
    assert_close(batch["reward"], (1 - 0.9**steps) / 0.1)
    assert_close(batch["discount"], 0.9**steps * ~(is_last & (label == 1)))


def test_a_replayed_sequence_retraces_the_memory_that_acted():
    module = spy(R2D1Module, learning_rate=0, sequence_length=2, burn_in=1, n_step=1, recurrent=8)
    batch = minibatches(module, mixed_counters(), num_envs=2)
    values = module.policy.head.values(module.encode(batch)).gather(-1, batch["action"][..., None])[..., 0]
    assert_close(values[batch["valid"]], batch["value"][batch["valid"]])
    assert batch["state", "cell"].any() and batch["previous_action"].any() and not batch["valid"].all()
    module.stored_state = False
    assert not torch.allclose(
        module.policy.head.values(module.encode(batch)).amax(-1)[0], batch["best_value"][0]
    )


class ShowsMask(Masked):
    """Observes its mask, and gives one at its time limit too."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.MultiBinary(5)

    def reset(self, **kwargs):
        _, info = super().reset(**kwargs)
        return self.mask, info

    def step(self, action):
        _, reward, is_over, _, _ = super().step(action)
        info = self._mask()
        return self.mask, reward, False, is_over, info


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_target_knows_the_actions_allowed_next(mode):
    env = (
        ShowsMask if mode is None else lambda: VectorWrapper(SyncVectorEnv([ShowsMask], autoreset_mode=mode))
    )
    batch = minibatches(spy(DQNModule, n_step=2), env)
    assert torch.equal(batch["action_mask"], batch["observation"] == 1)
    assert torch.equal(batch["next_action_mask"], batch["next_observation"] == 1) and batch["truncated"].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_targets_follow_at_their_interval_and_carry_buffers(compiled):
    class Marked(DQNModule):
        def learn(self, batch):
            self.policy.head.per_action[0].bias.data[:] = self.env_steps
            before = self.policy.encoder.network[1].running_mean.clone()
            super().learn(batch)
            self.marks.append(float(self.target.head.per_action[0].bias[0]))
            assert torch.equal(self.target.encoder.network[1].running_mean, before) == (
                self.env_steps % 12 == 0
            )

    module = Marked(encoder=NormEncoder, hidden_sizes=[], target_update_interval=12, compiled=compiled)
    module.marks = []
    fit(module, SamplerDataModule(total_steps=60, warmup_steps=8))
    assert module.marks == [12, 12, 12, 24, 24, 24, 36, 36, 36, 48, 48, 48, 60]


@pytest.mark.parametrize("module_class", [DQNModule, CategoricalDQNModule, R2D1Module, TD3Module, SACModule])
def test_prioritised_replay_favours_what_surprises(module_class):
    class Jackpot(Counter):
        def __init__(self):
            super().__init__(length=1)
            self.observation_space = spaces.Box(0, 1, (1,))
            if module_class in (TD3Module, SACModule):
                self.action_space = spaces.Box(-1, 1)

        def step(self, action):
            return self._observe(), 50.0 * (self._episode % 10 == 0), True, False, {}

        def _observe(self):
            return np.zeros(1, np.float32)

    class Sure(module_class):
        def build_networks(self, spec):
            super().build_networks(spec)
            if module_class is CategoricalDQNModule:
                self.policy.head.per_action[-1].bias.data[25::51] = 8  # That the return is 0.

    def jackpots(**data):
        module = spy(
            Sure,
            learning_rate=0,
            **{"sequence_length": 1, "burn_in": 0} if module_class is R2D1Module else {},
        )
        batch = minibatches(module, Jackpot, num_envs=1, total_steps=300, replay_ratio=8, **data)[0, -400:]
        return (batch["reward"] > 0).float().mean(), batch["weight"][batch["reward"] > 0].mean()

    uniform, prioritised = jackpots(prioritized=False), jackpots(prioritized=True, priority_alpha=1)
    assert uniform[0] < 0.2 and uniform[1] == 1
    assert prioritised[0] > 0.4 and prioritised[1] < 1


class OneGoalAtATime(Point):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < self._radius) - 1


class DiscretePoint(Point):
    def __init__(self):
        super().__init__(length=9)
        self.action_space = spaces.Discrete(2)

    def step(self, action):
        return super().step(np.array([1 - action, action]))


@pytest.mark.parametrize(
    ("module_class", "env", "data"),
    [
        (TD3Module, Point, {}),
        (SACModule, OneGoalAtATime, {"prioritized": True}),
        (DQNModule, lambda: SyncVectorEnv([DiscretePoint]), {}),
        (R2D1Module, DiscretePoint, {}),
    ],
)
def test_hindsight_rewards_goals_by_the_envs_own_rule(module_class, env, data):
    batch = minibatches(
        spy(module_class, **{"burn_in": 0} if module_class is R2D1Module else {}), env, hindsight=True, **data
    )
    after = batch[1]["observation"] if module_class is R2D1Module else batch[0]["next_observation"]
    assert torch.equal(after["desired_goal"], batch[0]["observation", "desired_goal"])
    has_reached = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1) < 0.05
    assert torch.equal(batch[0]["reward"], has_reached.float() - 1) and has_reached.float().mean() > 0.04


def test_hindsight_warns_of_a_wrapper_that_changes_rewards(notices):
    minibatches(
        spy(TD3Module), lambda: gymnasium.wrappers.TransformReward(Point(), lambda r: r / 2), hindsight=True
    )
    assert any("other rewards than its compute_reward" in notice for notice in notices)


def test_a_stack_of_atari_frames_costs_about_7_kilobytes_a_transition():
    keep = KeepReplay()
    module = spy(DQNModule, encoder=lambda _: torch.nn.Flatten(), hidden_sizes=[])
    fit(module, SamplerDataModule(stacked_screens, total_steps=120, replay_capacity=20_000), keep)
    assert 84 * 84 < keep.replay.nbytes / 20_000 < 7600
    batch = module.seen[-1][0]
    assert (
        torch.equal(batch["observation"][:, 1:], batch["next_observation"][:, :-1])
        and batch["observation"].any()
    )


def test_the_logged_total_spans_all_updates():
    logged = fit(spy(SACModule), SamplerDataModule(total_steps=110)).step_metrics
    parts = [logged[f"loss/{name}"] for name in ("critic", "actor", "temperature")]
    assert logged["loss/total"] == pytest.approx(sum(parts), rel=1e-5)


def test_a_resumed_run_says_that_it_refills_and_makes_no_burst_of_updates(notices):
    data = {"warmup_steps": 50, "seed": 0}
    fit(spy(SACModule), SamplerDataModule(total_steps=100, **data), Snapshot(dirpath="run", replay=False))
    resumed = spy(SACModule)
    trainer().fit(resumed, SamplerDataModule(total_steps=160, **data), ckpt_path="run/last.ckpt")
    assert resumed.steps_seen == list(range(151, 161))
    assert sum("Replay starts empty" in notice for notice in notices) == 1
