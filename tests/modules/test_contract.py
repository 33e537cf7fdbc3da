"""What every module must do."""

import copy
import functools
import math
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close

import rl_lightning
from rl_lightning import Addon, SamplerDataModule, load
from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from tests.support.envs import AnySpaces, Masked, clipped_lives
from tests.support.helpers import MemoryLogger, NormEncoder, Watch, are_identical, fit, tensors, trainer
from tests.support.modules import ACTION_SPACES, FAMILIES, MODULES, OBSERVATION_SPACES, Subject

PRIORITISED = [*FAMILIES[1:-2], "BEARModule", "DiscreteSACModule", "SACVModule", "PreQNModule", "SMMModule"]
COLLECTION = 8


@pytest.fixture(params=MODULES)
def subject(request):
    return Subject(request.param)


class Tally(Addon):
    total = 0.0

    def transform_collection(self, batch):
        self.total += float(batch["next_observation"].sum())
        return batch


def test_every_public_module_is_listed():
    public = {name for name in rl_lightning.__all__ if name.endswith("Module") and "Data" not in name}
    assert public == {"RLModule", "PretrainingModule", *MODULES}


def test_it_trains_with_no_arguments(subject):
    module = fit(subject.module_class(compiled=False), SamplerDataModule(), fast_dev_run=True)
    assert module.updates > 0 and module.task["env"] == module.data_needs().env
    with pytest.raises(TypeError):
        subject.module_class(1e-3)


@pytest.mark.parametrize("kind", OBSERVATION_SPACES)
def test_any_observations_and_every_action_in_the_envs_space(subject, kind):
    observations, actions = OBSERVATION_SPACES[kind], ACTION_SPACES[subject.actions]
    if subject.observations != "any" and kind == "nested":
        with pytest.raises(ValueError, match=f"{subject.name} .* the env"):
            fit(subject.module(), subject.data(lambda: AnySpaces(observations, actions)))
        return
    observations = subject.space(kind)
    data = subject.data(lambda: AnySpaces(observations, actions), total_steps=48)
    module = fit(subject.module(normalize_observations=True), data, Evaluation(episodes=1))
    assert module.updates > 0
    for deterministic in (True, False):
        assert actions.contains(module.predict(observations.sample(), deterministic=deterministic)[0])


def test_actions_that_it_cannot_take_are_refused_naming_both(subject):
    refused = {
        "any": [spaces.Text(3)],
        "bounded": [spaces.Box(0, np.inf)],
        "discrete": [spaces.Box(-1, 1), spaces.MultiDiscrete([2, 2])],
        "box": [spaces.Discrete(2), spaces.Box(0, np.inf), ACTION_SPACES["any"]],
    }
    for space in refused[subject.actions]:
        name = "no fixed shape" if subject.actions == "any" else subject.name
        with pytest.raises(ValueError, match=name) as error:
            fit(subject.module(), subject.data(lambda space=space: AnySpaces(subject.space("pixels"), space)))
        assert str(space[0] if isinstance(space, spaces.Tuple) else space) in str(error.value)


@pytest.mark.parametrize("name", [name for name, entry in MODULES.items() if entry.actions != "box"])
def test_no_forbidden_action_is_sent(name):
    subject = Subject(name)
    assert (
        fit(subject.module(), subject.data(lambda: subject.seeing(Masked())), Evaluation(episodes=2)).updates
        > 0
    )


def test_one_seed_gives_one_run_whether_or_not_it_is_evaluated(subject):
    def run(seed, *callbacks):
        module = subject.module(normalize_observations=True, normalize_rewards=True, encoder=NormEncoder)
        return fit(module, subject.data(seed=seed), *callbacks)

    first = run(1)
    assert are_identical(first, run(1, Evaluation(episodes=2, deterministic=False)))
    assert not are_identical(first, run(2))


@pytest.mark.parametrize(("name", "is_nested"), [(name, name in FAMILIES) for name in MODULES])
def test_the_compiled_update_agrees_with_the_eager_one(name, is_nested, notices):
    subject = Subject(name)

    def data():
        return subject.data(nested if is_nested else None, total_steps=160)

    def nested():
        return AnySpaces(copy.deepcopy(OBSERVATION_SPACES["nested"]), ACTION_SPACES[subject.actions])

    watch = Watch()
    # With its usual eps, Adam turns a rounding error in a gradient near 0 into a whole step.
    settings = {"normalize_observations": True, "normalize_rewards": True, "optimizer_kwargs": {"eps": 1e-5}}
    eager = fit(subject.module(compiled=False, **settings), data())
    compiled = fit(subject.module(compiled=True, **settings), data(), watch)
    assert watch.is_compiled, notices
    assert_close(tensors(compiled), tensors(eager), atol=1e-4, rtol=1e-4)
    assert max((after - watch.start[name]).abs().max() for name, after in compiled.named_parameters()) > 3e-3


def test_asynchronous_workers_give_the_same_steps_and_updates_as_the_serial_sampler(subject):
    """With a learning rate of 0 it cannot matter which weights act, so the experience must be equal too."""

    def run(*callbacks):
        explores = "exploration_fraction" in subject.module().init_arguments
        still = {"exploration_fraction": 0} if explores else subject.still
        module, logger = subject.module(learning_rate=0, addons=[Tally()], **still), MemoryLogger()
        data = subject.data(**{"prioritized": True} if subject.name in PRIORITISED else {})
        return fit(module, data, *callbacks, logger=logger), logger.series("async/policy_lag")

    (serial, no_lags), (overlapped, lags) = run(), run(AsyncThrottle())
    assert (overlapped.env_steps, overlapped.updates) == (96, serial.updates)
    assert overlapped.addons[0].total == serial.addons[0].total != 0
    assert lags[96] > 0 and not no_lags


def test_it_stops_anneals_evaluates_and_saves_at_the_marks(subject, tmp_path):
    logger = MemoryLogger()
    module = subject.module(learning_rate="linear:1e-3:0")
    callbacks = Evaluation(episodes=1), Snapshot(dirpath="run", mode="all")
    fit(
        module,
        subject.data(total_steps=250, steps_per_epoch=100),
        *callbacks,
        logger=logger,
        log_every_n_steps=1,
    )
    marks = [math.ceil(mark / COLLECTION) * COLLECTION for mark in (100, 200, 250)]
    assert module.env_steps == marks[-1]
    assert list(logger.series("eval/return")) == marks
    assert sorted(load(path).env_steps for path in tmp_path.glob("run/step-*.ckpt")) == marks
    for step in marks:
        expected = 1e-3 * max(1 - step / 250, 0)
        assert logger.series("train/learning_rate")[step] == pytest.approx(
            expected, abs=1.01e-3 * COLLECTION / 250
        )
    for name in ("train/return", "loss/total", "time/steps_per_second", "time/updates_per_second"):
        assert logger.series(name), name
    shares = [logger.series(f"time/{name}_share")[marks[1]] for name in ("sampling", "learning")]
    assert min(shares) > 0 and sum(shares) <= 1


def test_the_trainers_limits_and_stock_callbacks_work(subject):
    limited = trainer(max_steps=3)
    limited.fit(subject.module(), subject.data(total_steps=None))
    assert limited.global_step == 3
    best = ModelCheckpoint("best", monitor="eval/length")
    stopping = EarlyStopping("eval/length", patience=1, min_delta=100)
    module = subject.module()
    fit(
        module,
        subject.data(total_steps=1e6),
        Evaluation(episodes=1),
        best,
        stopping,
        enable_checkpointing=True,
    )
    assert module.env_steps == 64 and load(best.best_model_path).env_steps in (32, 64)


def test_a_checkpoint_holds_the_whole_module_and_reproduces_its_score(subject):
    logger = MemoryLogger()
    module = subject.module(normalize_observations=True, encoder=NormEncoder)
    data = subject.data(env_kwargs={"max_episode_steps": 30})
    fit(module, data, Evaluation(episodes=3), Snapshot(dirpath="run"), logger=logger)
    restored = load("run/last.ckpt")
    assert type(restored) is type(module) and are_identical(restored, module)
    assert (restored.env_steps, restored.updates) == (96, module.updates)
    # Defaults are stored, so that they are free to change.
    assert "optimizer" in torch.load("run/last.ckpt")["state_dict"]["_extra_state"]["arguments"]
    if "gamma" in subject.takes:
        assert restored.init_arguments["gamma"] == module.gamma
    (scores,) = trainer(Evaluation(episodes=3)).validate(restored, SamplerDataModule(), verbose=False)
    assert scores["eval/return"] == logger.series("eval/return")[96]
    assert are_identical(pickle.loads(pickle.dumps(module)), copy.deepcopy(module))


def test_a_resumed_run_goes_on_from_the_checkpoint(subject):
    first, watch = fit(subject.module(), subject.data(), Snapshot(dirpath="run")), Watch()
    resumed = subject.module()
    trainer(watch).fit(resumed, subject.data(total_steps=192), ckpt_path="run/last.ckpt")
    assert_close(
        watch.optimizers,
        [each["state"] for each in torch.load("run/last.ckpt")["optimizer_states"]],
        rtol=0,
        atol=0,
    )
    assert are_identical(watch.start, tensors(first)) and not are_identical(resumed, first)
    warmup = 16 if first.data_needs().replay else 0  # With its replay, it does not warm up again.
    least = first.updates * (192 - warmup) // (96 - warmup)  # `first` may be owed part of an update.
    assert resumed.env_steps == 192 and least <= resumed.updates <= least + bool(warmup)


def test_reported_returns_are_whole_games_and_raw(subject):
    logger = MemoryLogger()
    data = subject.data(subject.acting_in(functools.partial(clipped_lives, record=True)))
    fit(subject.module(normalize_rewards=True), data, Evaluation(episodes=2), logger=logger)
    assert {*logger.series("train/return").values(), *logger.series("eval/return").values()} == {300}


def test_a_nan_from_an_env_is_named(subject):
    def broken():
        env = Counter(label=1)
        return gymnasium.wrappers.TransformObservation(
            env, lambda seen: seen / (seen[1] < 3), env.observation_space
        )

    if subject.observations == "picture":
        pytest.skip("bytes hold no NaN")
    with pytest.raises(ValueError, match="Env 0 returned a NaN"), np.errstate(all="ignore"):
        fit(subject.module(), subject.data(subject.acting_in(broken)))


class HalfFrozen(nn.Sequential):
    def __init__(self, space):
        frozen = nn.Linear(math.prod(space.shape), 8).requires_grad_(False)
        super().__init__(frozen, nn.Dropout(0.5), nn.Linear(8, 8))

    def forward(self, observation):
        return super().forward(observation.flatten(1))


def test_frozen_weights_stay_frozen_and_dropout_is_off_when_acting(subject):
    watch = Watch()
    module = fit(subject.module(encoder=HalfFrozen, optimizer="AdamW"), subject.data(), watch)
    for name, after in tensors(module).items():
        if ".network.0." in name or (".network.2." in name and "target" not in name):
            assert torch.equal(after, watch.start[name]) == (".network.0." in name), name
    observations = np.random.default_rng(0).normal(size=(50, *module.spec.observation_space.shape))
    assert np.array_equal(module.predict(observations)[0], module.predict(observations)[0])


class Bonus(Addon):
    def build(self, spec, feature_size):
        self.head = nn.Linear(feature_size, 1)

    def transform_collection(self, batch):
        return batch.set("bonus", torch.full_like(batch["reward"], 5))

    def transform_minibatch(self, batch):
        return batch.set("bonus", 2 * batch["bonus"])

    def losses(self, batch, features):
        return {"guess": (self.head(features) - 1).square().mean(), "bonus": batch["bonus"].mean()}


def test_addons_change_batches_and_are_trained(subject):
    watch = Watch()
    module = fit(subject.module(addons=[Bonus()]), subject.data(), watch)
    assert module.step_metrics["loss/bonus"] == 10
    assert not torch.equal(module.addons[0].head.bias, watch.start["addons.0.head.bias"])


def test_configure_optimizers_is_honoured_or_refused(subject):
    class Still(subject.module_class):
        def configure_optimizers(self):
            usual = super().configure_optimizers()
            usual = usual if isinstance(usual, list) else [usual]
            return [torch.optim.SGD(each.param_groups[0]["params"], lr=0) for each in usual]

    class TooMany(subject.module_class):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.1) for _ in range(3)]

    watch = Watch()
    module = fit(Still(**subject.settings | subject.still), subject.data(), watch)
    assert module.updates and all(
        torch.equal(after, watch.start[name]) for name, after in module.named_parameters()
    )
    with pytest.raises(ValueError, match="configure_optimizers"):
        fit(TooMany(**subject.settings), subject.data())


def test_mixed_precision_trains(subject):
    module = fit(subject.module(), subject.data(), precision="bf16-mixed")
    assert module.updates and all(parameter.isfinite().all() for parameter in module.parameters())
