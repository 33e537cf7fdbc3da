import copy
import functools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from rl_lightning import A2CModule, PPOModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from tests.support.helpers import (
    MemoryLogger,
    NormEncoder,
    Scaled,
    are_identical,
    fit,
    run_script,
    small_data,
    small_ppo,
    trainer,
)


def epochs(count, **settings):
    return small_data(total_steps=32 * count, steps_per_epoch=32, **settings)


def files(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def saved(module=None, data=None):
    return fit(module, data, Snapshot(dirpath="."))


class Scores(Callback):
    def __init__(self, *scores):
        self.scores = iter(scores)

    def on_train_epoch_end(self, trainer, module):
        module.log("score", next(self.scores))


@pytest.mark.parametrize(
    ("mode", "steps"), [("last", []), ("all", [32, 64, 96, 128]), ("gap", [64, 128]), ("last+gap", [64, 128])]
)
def test_modes(mode, steps):
    fit(None, epochs(4), Snapshot(dirpath=Path("a b"), mode=mode, gap=2))
    assert files("a b") == ["last.ckpt", *(f"step-{step:09d}.ckpt" for step in steps)]
    assert [load(Path("a b", name)).env_steps for name in files("a b")] == [128, *steps]


def test_mode_none_writes_nothing():
    fit(None, None, Snapshot(dirpath="snapshots", mode="none"))
    assert files() == []


def test_the_best_survives_a_resume_from_an_older_snapshot():
    def snapshot():
        return Snapshot(dirpath=".", mode="all+best", monitor="score")

    fit(None, epochs(3), snapshot(), Scores(1.0, 5.0, 2.0))
    assert (load("best.ckpt").env_steps, load("last.ckpt").env_steps) == (64, 96)
    trainer(snapshot(), Scores(3.0, 4.0)).fit(small_ppo(), epochs(3), ckpt_path="step-000000032.ckpt")
    assert load("best.ckpt").env_steps == 64
    trainer(snapshot(), Scores(6.0)).fit(small_ppo(), epochs(4), ckpt_path="last.ckpt")
    assert load("best.ckpt").env_steps == 128


def test_each_epoch_evaluates_before_it_saves_whatever_the_order_given():
    logger = MemoryLogger()
    fit(
        small_ppo(learning_rate=0.05),
        epochs(6),
        Snapshot(dirpath=".", mode="best"),
        Evaluation(),
        logger=logger,
    )
    scores = logger.series("eval/return")
    assert len(set(scores.values())) > 1
    assert scores[load("best.ckpt").env_steps] == max(scores.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "lats"}, "Did you mean 'last'"),
        ({"mode": "best"}, "Add an Evaluation"),
        ({"gap": 0}, "gap must be"),
    ],
)
def test_a_bad_snapshot_setting_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(None, None, Snapshot(**settings))


def test_a_new_run_sets_an_earlier_runs_snapshots_aside():
    saved(None, epochs(3))
    saved(None, epochs(1))
    assert (load("last.ckpt").env_steps, load("earlier-1/last.ckpt").env_steps) == (32, 96)


def test_a_failed_write_leaves_the_last_snapshot_whole(monkeypatch):
    save = torch.save

    def fill_the_disk(checkpoint, file):
        if checkpoint["global_step"] < 2:
            return save(checkpoint, file)
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        saved(None, epochs(3))
    assert files() == ["last.ckpt"] and load("last.ckpt").env_steps == 32


def test_broken_weights_never_replace_a_whole_snapshot():
    class Break(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.critic[0].bias.data /= module.env_steps < 64

    with pytest.raises(FloatingPointError, match=r"critic\.0\.bias"):
        fit(None, epochs(3), Break(), Snapshot(dirpath="."))
    assert load("last.ckpt").env_steps == 32


@pytest.mark.parametrize("make", [small_ppo, A2CModule])
def test_a_checkpoint_is_plain_data_and_restores_the_whole_module(make):
    module = make(
        encoder=functools.partial(NormEncoder, width=np.int64(6)),
        addons=[Scaled(0.5)],
        gamma=np.float64(0.9),
        learning_rate=lambda left: 1e-3 * left,
        optimizer=torch.optim.AdamW,
        recurrent=True,
        normalize_observations=True,
        normalize_rewards=True,
    )
    fit(
        module,
        small_data("Pendulum-v1"),
        Snapshot(dirpath="."),
        ModelCheckpoint(".", "stock"),
        enable_checkpointing=True,
    )
    assert torch.load("last.ckpt", weights_only=True)["state_dict"]["_extra_state"]["version"] == 5
    for loaded in (load("last.ckpt"), type(module).load_from_checkpoint("stock.ckpt")):
        assert type(loaded) is type(module) and are_identical(loaded, module)
        assert (loaded.env_steps, loaded.updates, loaded.gamma, loaded.addons[0].scale) == (
            64,
            module.updates,
            0.9,
            0.5,
        )
        assert loaded.predict(np.ones(3))[0] == module.predict(np.ones(3))[0]
    with pytest.raises(ValueError, match="Pass learning_rate="):
        fit(load("last.ckpt"), small_data("Pendulum-v1", total_steps=96))
    assert fit(load("last.ckpt", learning_rate=1e-3), small_data(None, total_steps=96)).env_steps == 96


def test_a_custom_encoder_reloads_in_a_new_process_but_is_never_imported_for_the_file():
    saved(small_ppo(encoder={"class_path": "tests.support.helpers.NormEncoder", "init_args": {"width": 5}}))
    printed = run_script("""
        import sys, numpy
        from rl_lightning import load

        try:
            load("last.ckpt")
        except ValueError as error:
            print(error, "tests.support.helpers" in sys.modules)
        import tests.support.helpers
        print(load("last.ckpt").policy.encoder.size)
    """)
    assert "has not been imported from tests.support.helpers. Import it first" in printed
    assert printed.endswith("or pass encoder=... to `load`. False\n5\n")


def test_a_lambda_encoder_must_be_passed_again():
    module = saved(small_ppo(encoder=lambda _: nn.Linear(4, 3)))
    with pytest.raises(ValueError, match=r"lambda.*Pass encoder="):
        load("last.ckpt")
    assert are_identical(load("last.ckpt", encoder=lambda _: nn.Linear(4, 3)), module)
    with pytest.raises(ValueError, match="has other networks"):
        load("last.ckpt", encoder=lambda _: nn.Linear(4, 7))


def named(path):
    return {"__recipe__": "name", "path": path}


def edit_record(change):
    checkpoint = torch.load("last.ckpt", weights_only=True)
    change(checkpoint["state_dict"]["_extra_state"])
    torch.save(checkpoint, "last.ckpt")


@pytest.mark.parametrize(
    "arguments",
    [
        {"encoder": named("os:makedirs")},
        {"encoder": named("tests.support.helpers:os.makedirs")},
        {"encoder": named("torch:save")},
        {"encoder": "os.makedirs"},
        {"encoder": {"class_path": "os.makedirs", "init_args": {"mode": torch.ones(1)}}},
        {"addons": [{"__recipe__": "instance", "of": named("os:makedirs"), "arguments": {"name": "ran"}}]},
        {
            "gamma": {
                "__recipe__": "instance",
                "of": named("tests.support.helpers:PPOModule"),
                "arguments": {},
            }
        },
    ],
)
def test_a_file_cannot_choose_code_to_run(arguments):
    saved()
    edit_record(lambda record: record["arguments"].update(arguments))
    with pytest.raises(ValueError, match="cannot be restored"):
        load("last.ckpt")
    assert files() == ["last.ckpt"]


@pytest.mark.parametrize("env", ["this:CartPole-v1", "this.Env"])
def test_a_files_env_is_never_imported(env):
    saved()
    edit_record(lambda record: record["task"].update(env=env))
    with pytest.raises(ValueError, match=r"[Pp]ass (it|that id) as env"):
        trainer().validate(load("last.ckpt"), small_data(None))
    assert "this" not in sys.modules


def test_a_pickled_object_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": Trap()}, "last.ckpt")
    with pytest.raises(ValueError, match="could run code"):
        load("last.ckpt")
    assert files() == ["last.ckpt"]


def flip_a_bit(data):
    middle = data.index(load("last.ckpt").critic[0].weight.detach().numpy().tobytes())
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_bit])
def test_a_damaged_checkpoint_is_named_by_load_and_by_fit(damage):
    saved()
    Path("bad.ckpt").write_bytes(damage(Path("last.ckpt").read_bytes()))
    with pytest.raises(ValueError, match=r"bad\.ckpt is cut off, corrupt"):
        load("bad.ckpt")
    with pytest.raises(ValueError, match=r"bad\.ckpt is cut off, corrupt"):
        trainer().fit(small_ppo(), small_data(), ckpt_path="bad.ckpt")


def test_other_files_are_refused():
    saved()
    edit_record(lambda record: record.update(version=6))
    torch.save(nn.Linear(1, 1).state_dict(), "other.ckpt")
    for path, message in [
        ("last.ckpt", "Upgrade"),
        ("other.ckpt", "not a checkpoint of"),
        ("no.ckpt", "no checkpoint"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load(path)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("error:You're resuming")
def test_a_resume_restores_counters_optimiser_and_schedule_and_takes_new_settings(compiled):
    settings = {"normalize_observations": True, "compiled": compiled}
    saved(small_ppo(**settings), epochs(2))
    module, logger = (
        small_ppo(learning_rate="linear:0.4:0", optimizer_kwargs={"eps": 0.1}, **settings),
        MemoryLogger(),
    )
    resumed = trainer(logger=logger)
    resumed.fit(module, epochs(4), ckpt_path="last.ckpt")
    (optimizer,) = resumed.optimizers
    assert (module.env_steps, module.updates, resumed.current_epoch) == (128, 16, 4)
    assert {int(state["step"]) for state in optimizer.state.values()} == {16}
    assert module.policy.encoder.inputs[0].moments.count == 128
    assert logger.series("train/learning_rate") == pytest.approx({96: 0.2, 128: 0.1})
    assert optimizer.param_groups[0]["eps"] == 0.1


def test_resuming_a_finished_run_trains_nothing_and_says_so(notices):
    finished, module = saved(), small_ppo()
    trainer().fit(module, small_data(), ckpt_path="last.ckpt")
    assert are_identical(module, finished)
    assert "Raise total_steps" in notices[0]


@pytest.mark.parametrize(
    ("module", "env", "message"),
    [
        ({"hidden_sizes": [9]}, "CartPole-v1", r"made with hidden_sizes=\[8\]"),
        ({"optimizer": "SGD"}, "CartPole-v1", "state of Adam, but this run uses SGD"),
        ({}, "Acrobot-v1", "trained with observations"),
    ],
)
def test_resuming_into_something_else_is_refused(module, env, message):
    saved()
    with pytest.raises(ValueError, match=message):
        trainer().fit(small_ppo(**module), small_data(env, total_steps=96), ckpt_path="last.ckpt")


def test_putting_back_weights_in_mid_run_leaves_the_counters_alone():
    class Rewind(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 1:
                self.kept = copy.deepcopy(module.state_dict())
            module.load_state_dict(self.kept)

    assert fit(None, epochs(3), Rewind(), max_steps=9).trainer.global_step == 3


class Subclass(PPOModule):
    def __init__(self, bonus, **settings):
        super().__init__(**settings)
        self.bonus = bonus


def test_a_users_subclass_loads_with_its_own_arguments():
    saved(Subclass(3, n_epochs=1))
    loaded = load("last.ckpt")
    assert (type(loaded), loaded.bonus, loaded.n_epochs) == (Subclass, 3, 1)
