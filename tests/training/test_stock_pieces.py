"""Lightning's own callbacks, loggers, plugins and ways of loading."""

import csv
import functools
import http.server
import io
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning import callbacks as stock
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import AsyncCheckpointIO
from pytorch_lightning.tuner import Tuner
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.testing import assert_close

from rl_lightning import DQNModule, PPOModule, SamplerDataModule, load
from rl_lightning.callbacks import Evaluation, Snapshot
from rl_lightning.envs.tasks import Counter
from rl_lightning.training.lightning.checkpoints import CheckedIO
from tests.support.helpers import (
    MemoryLogger,
    are_identical,
    fit,
    run_script,
    small_data,
    small_ppo,
    tensors,
    trainer,
)

EPOCHS = {"total_steps": 192, "steps_per_epoch": 64}


def small_dqn(module_class=DQNModule):
    return module_class(hidden_sizes=[8], batch_size=8)


def replayed(env="CartPole-v1", **settings):
    return small_data(env, **EPOCHS | {"warmup_steps": 32, "replay_ratio": 2} | settings)


def first_weight(module):
    return next(module.policy.parameters()).detach().clone()


class Weights(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append(first_weight(module))


def score_of(path):
    (scores,) = trainer(Evaluation(episodes=3)).validate(load(path), SamplerDataModule(), verbose=False)
    return scores["eval/return"]


@pytest.mark.parametrize(
    ("make_callback", "shares"),
    [
        (lambda: stock.EMAWeightAveraging(decay=0.5), [1 / 32, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2]),
        (lambda: stock.EMAWeightAveraging(decay=0.9, update_starting_at_step=99), [0] * 5 + [1]),
        (stock.WeightAveraging, [1 / 6] * 6),
        (lambda: stock.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(1.0)), [1] + [0] * 5),
    ],
)
def test_the_average_is_scored_and_saved_while_training_goes_on_as_without_it(make_callback, shares):
    make = functools.partial(small_ppo, learning_rate=0.05, normalize_observations=True)
    fit(make(), small_data(**EPOCHS), plain := Weights())
    callbacks = (
        Evaluation(episodes=3),
        Snapshot(dirpath=".", mode="all"),
        (seen := Weights()),
        make_callback(),
    )
    module = fit(make(), small_data(**EPOCHS), *callbacks, logger=(logger := MemoryLogger()))
    assert_close(seen.seen, plain.seen, rtol=0, atol=0)
    saved = load("last.ckpt")
    assert_close(
        first_weight(saved), sum(share * each for share, each in zip(shares, seen.seen, strict=True))
    )
    assert are_identical(saved, module) and (saved.env_steps, saved.updates) == (192, 24)
    assert {int(each) for name, each in tensors(saved).items() if name.endswith("count")} == {192}
    scores = logger.series("eval/return")
    assert scores == {step: pytest.approx(score_of(f"step-{step:09d}.ckpt")) for step in (64, 128, 192)}


def test_an_averaged_run_resumes_with_both_sets_of_weights():
    def run(total_steps, **arguments):
        module, seen = small_dqn(), Weights()
        start = stock.LambdaCallback(on_train_start=lambda _, module: starts.append(first_weight(module)))
        callbacks = stock.WeightAveraging(), Snapshot(dirpath="."), seen, start
        trainer(*callbacks).fit(module, replayed(total_steps=total_steps), **arguments)
        return seen.seen

    starts = []
    before, after = run(128), run(256, ckpt_path="last.ckpt")
    assert torch.equal(starts[1], before[-1])
    assert_close(first_weight(load("last.ckpt")), torch.stack(before + after).mean(0))


def test_a_failed_evaluation_leaves_the_trained_weights_in_the_module():
    class Broken(Counter):
        def step(self, action):
            raise OSError("no simulator")

    module, seen = small_ppo(), Weights()
    with pytest.raises(OSError, match="no simulator"):
        fit(module, small_data(Counter), stock.WeightAveraging(), Evaluation(env=Broken), seen)
    assert torch.equal(first_weight(module), seen.seen[-1])


def test_what_would_save_other_weights_than_the_average_is_refused():
    with pytest.raises(ValueError, match="WeightAveraging with ModelPruning"):
        fit(None, None, stock.WeightAveraging(), stock.ModelPruning("l1_unstructured"))
    keeper = stock.ModelCheckpoint(save_weights_only=True)
    with pytest.raises(ValueError, match="save_weights_only with WeightAveraging"):
        fit(None, None, stock.WeightAveraging(), keeper, enable_checkpointing=True)


@pytest.mark.parametrize("has_replay", [False, True])
def test_the_pruned_policy_is_the_one_that_is_scored_and_saved(has_replay):
    module, data = (small_dqn(), replayed()) if has_replay else (small_ppo(), small_data(**EPOCHS))
    pruning = stock.ModelPruning("l1_unstructured", amount=0.5, use_global_unstructured=False)
    callbacks = Evaluation(episodes=3), Snapshot(dirpath=".", mode="all"), pruning
    fit(module, data, *callbacks, logger=(logger := MemoryLogger()))
    scores = logger.series("eval/return")
    assert scores == {step: pytest.approx(score_of(f"step-{step:09d}.ckpt")) for step in (64, 128, 192)}
    assert are_identical(load("last.ckpt"), module)
    assert all(
        (each == 0).float().mean() == 7 / 8 for each in module.policy.parameters() if each.numel() == 32
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_target_follows_a_network_that_is_pruned_alone(compiled, no_kernels):
    class PolicyPruning(stock.ModelPruning):
        def setup(self, trainer, module, stage):
            self.own = set(module.policy.modules())
            super().setup(trainer, module, stage)

        def filter_parameters_to_prune(self, parameters):
            return [(layer, name) for layer, name in parameters if layer in self.own and name == "weight"]

    module = DQNModule(hidden_sizes=[8], batch_size=8, target_update_interval=1, compiled=compiled)
    fit(module, replayed(), PolicyPruning("l1_unstructured", apply_pruning=lambda epoch: epoch == 0))
    own = set(module.policy.parameters())
    weights = torch.cat(
        [each.flatten() for each in module.parameters() if each.dim() == 2 and each not in own]
    )
    assert (weights == 0).float().mean() == 0.5


def test_finetuning_freezes_and_thaws():
    class Thaw(stock.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.policy)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.make_trainable(module.policy)

    class Extra(PPOModule):
        def build_networks(self, spec):
            super().build_networks(spec)
            self.extra = torch.nn.Parameter(torch.ones(()))

        def losses(self, *given):
            return super().losses(*given) | {"extra": self.extra**2}

    fit(small_ppo(Extra), small_data(**EPOCHS), Thaw(), weights := Weights())
    assert torch.equal(*weights.seen[:2]) and not torch.equal(*weights.seen[1:3])


def test_the_tuner_is_refused_and_leaves_the_trainer_usable():
    shared, module = trainer(), small_ppo()
    for search, setting in (("lr_find", "learning_rate"), ("scale_batch_size", "batch_size")):
        with pytest.raises(ValueError, match=rf"Tuner.*model\.{setting} with rl_lightning\.sweep"):
            getattr(Tuner(shared), search)(module, datamodule=small_data())
    shared.fit(module, small_data())
    assert module.env_steps == 64


@pytest.mark.parametrize("has_replay", [False, True])
def test_self_log_follows_env_steps_and_is_there_at_the_end_of_the_epoch(has_replay):
    class Logging(DQNModule if has_replay else PPOModule):
        def training_step(self, batch, index):
            super().training_step(batch, index)
            self.log("steps", float(self.env_steps), on_step=True, on_epoch=True)
            steps.setdefault(self.current_epoch, []).append(self.env_steps)

        def validation_step(self, batch, index):
            self.log("checked", 1.0)

    def look(trainer, module):
        offered[module.env_steps] = float(trainer.callback_metrics["steps"])

    steps, offered, logger = {}, {}, MemoryLogger()
    module, data = (
        (small_dqn(Logging), replayed()) if has_replay else (small_ppo(Logging), small_data(**EPOCHS))
    )
    fit(module, data, stock.LambdaCallback(on_train_epoch_end=look), logger=logger, log_every_n_steps=1)
    means = {each[-1]: sum(each) / len(each) for each in steps.values()}
    assert logger.series("steps_step") == {step: step for each in steps.values() for step in each}
    assert logger.series("steps_epoch") == offered == means and list(means) == [64, 128, 192]
    module.trainer.validate(module, data, verbose=False)
    assert logger.series("checked") == {192: 1}


@pytest.mark.filterwarnings("ignore:.*flops_per_batch")
def test_stock_monitors_follow_env_steps():
    logger = MemoryLogger()
    monitors = stock.LearningRateMonitor("step"), stock.DeviceStatsMonitor(), stock.ThroughputMonitor(len)
    fit(None, small_data(), *monitors, logger=logger, log_every_n_steps=1)
    assert list(logger.series("lr-Adam")) == [0, 32]
    assert list(logger.series("DeviceStatsMonitor.on_train_batch_end/cpu_percent")) == [32, 64]
    assert list(logger.series("train/batches")) == [32, 64]


def logged_steps(path):
    return [int(row["step"]) for row in csv.DictReader(Path(path).read_text().splitlines())]


def test_the_csv_logger_writes_as_it_goes_and_keeps_an_earlier_log():
    seen = []
    look = stock.LambdaCallback(on_train_batch_end=lambda *_: seen.append(logged_steps("log/metrics.csv")))
    for total_steps in (64, 32):
        logger = CSVLogger(".", name="", version="log")
        fit(None, small_data(total_steps=total_steps), look, logger=logger, log_every_n_steps=1)
    assert seen == [[32], [32, 64], [32]]
    assert logged_steps("log/earlier-1-metrics.csv") == [32, 64]


def test_early_stopping_waits_for_a_value_and_counts_only_new_ones():
    stopper = stock.EarlyStopping("train/return", mode="max", patience=2)
    data = small_data(lambda: Counter(64), total_steps=1e4, steps_per_epoch=32)
    assert fit(None, data, stopper).env_steps == 3 * 2 * 64


def test_monitors_wait_for_the_end_of_the_warm_up():
    stopper = stock.EarlyStopping("loss/total", stopping_threshold=1e9)
    keeper = stock.ModelCheckpoint("kept", monitor="loss/total")
    data = replayed(warmup_steps=128, total_steps=1e4)
    assert fit(small_dqn(), data, stopper, keeper, enable_checkpointing=True).env_steps == 192
    assert load(keeper.best_model_path).env_steps == 192


@pytest.mark.parametrize("kind", [stock.EarlyStopping, stock.ModelCheckpoint])
def test_a_metric_that_will_never_come_is_refused(kind, notices):
    with pytest.raises(ValueError, match=rf"{kind.__name__} monitors 'train/retrun'.*mean 'train/return'"):
        fit(None, None, kind(monitor="train/retrun"), enable_checkpointing=True)
    assert fit(None, None, stock.EarlyStopping("mine", strict=False)).env_steps == 64
    assert notices == ["EarlyStopping never got a value of 'mine'."]


def test_slow_asynchronous_saving_always_leaves_a_whole_checkpoint(monkeypatch):
    def save_slowly(self, *args, **kwargs):
        time.sleep(0.2)
        counts.append(len(list(Path().glob("kept/*.ckpt"))))
        assert threading.current_thread() is not threading.main_thread()
        save(self, *args, **kwargs)

    counts, save = [], CheckedIO.save_checkpoint
    monkeypatch.setattr(CheckedIO, "save_checkpoint", save_slowly)
    keeper = stock.ModelCheckpoint("kept")
    module = fit(None, small_data(**EPOCHS), keeper, plugins=[AsyncCheckpointIO()], enable_checkpointing=True)
    (path,) = Path("kept").iterdir()
    assert counts == [0, 1, 1] and are_identical(load(path), module)
    module.trainer.save_checkpoint("later.ckpt")
    module.trainer.validate(module, small_data(), ckpt_path="later.ckpt", verbose=False)


def test_failed_asynchronous_saving_keeps_the_checkpoint_before(monkeypatch):
    def save_once(self, checkpoint, *args, **kwargs):
        if checkpoint["epoch"]:
            raise OSError("the disk is gone")
        save(self, checkpoint, *args, **kwargs)

    save = CheckedIO.save_checkpoint
    monkeypatch.setattr(CheckedIO, "save_checkpoint", save_once)
    flags = {"plugins": [AsyncCheckpointIO()], "enable_checkpointing": True}
    with pytest.raises(OSError, match="the disk is gone"):
        fit(None, small_data(**EPOCHS), stock.ModelCheckpoint("kept"), **flags)
    assert [load(path).env_steps for path in Path("kept").iterdir()] == [64]


@pytest.fixture
def saved():
    module = fit()
    module.trainer.save_checkpoint("agent.ckpt")
    return module


def test_any_map_location_loads(saved):
    asked = []
    for place in ("cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, tag: asked.append(tag)):
        assert are_identical(PPOModule.load_from_checkpoint("agent.ckpt", place, hparams_file=None), saved)
    assert set(asked) == {"cpu"}
    assert PPOModule.load_from_checkpoint("agent.ckpt", "meta").device.type == "meta"
    with pytest.raises(ValueError, match="whole, but map_location"):
        PPOModule.load_from_checkpoint("agent.ckpt", {"cpu": "cuda:99"})


def test_urls_and_open_files_load(saved, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    in_memory = f"memory://{tmp_path.name}/agent.ckpt"
    saved.trainer.save_checkpoint(in_memory)
    torch.save({"state_dict": Path()}, "objects.ckpt")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, open("agent.ckpt", "rb") as file:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            for source in (f"{site}/agent.ckpt?key=1", in_memory, (tmp_path / "agent.ckpt").as_uri(), file):
                assert are_identical(PPOModule.load_from_checkpoint(source), saved)
            with pytest.raises(FileNotFoundError, match=r"no checkpoint file at http"):
                load(f"{site}/other.ckpt")
            with pytest.raises(ValueError, match="could run code"):
                load(f"{site}/objects.ckpt")
        finally:
            server.shutdown()
    trainer().fit(module := small_ppo(), small_data(total_steps=96), ckpt_path=in_memory)
    assert module.updates == 12
    fsspec.filesystem("memory").rm(in_memory)
    with pytest.raises(ValueError, match="cut off"):
        load(io.BytesIO(Path("agent.ckpt").read_bytes()[:999]))
    with pytest.raises(TypeError, match="'rb'"):
        load(io.StringIO())


def test_the_other_lightning_package_is_told_what_to_do():
    printed = run_script("""
        from rl_lightning import PPOModule, SamplerDataModule, Trainer
        import lightning as L

        for trainer in (L.Trainer(), Trainer(callbacks=[L.pytorch.callbacks.EarlyStopping("eval/return")])):
            try:
                trainer.fit(PPOModule(), SamplerDataModule())
            except TypeError as error:
                print(error)
    """).splitlines()
    assert [line.partition(" is from")[0] for line in printed] == ["This Trainer", "EarlyStopping"]
    assert all("Put `import lightning.pytorch` above" in line for line in printed)
