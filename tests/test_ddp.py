"""Two real ranks on loopback."""

import pytest
import torch

from tests.helpers import are_identical, run_script

SCRIPT = """
    import sys, torch
    from pytorch_lightning import Callback
    from rl_lightning import A2CModule, DQNModule, PPOModule, R2D1Module, SACModule
    from rl_lightning.callbacks import Evaluation, Snapshot
    from rl_lightning.envs.tasks import Counter
    from tests.helpers import NormEncoder, small_data, small_ppo, tensors, trainer
    from tests.two_optimizers import TwoOptimizers

    class Report(Callback):
        def __init__(self, name):
            self.name, self.batches = name, []

        def on_train_batch_start(self, trainer, module, batch, index):
            if hasattr(batch, "to_dict"):
                self.batches.append(batch.to_dict())
            if index == 0:
                self.start = tensors(module)
            if self.name == "stop" and trainer.global_rank == 1 and index == 1:
                trainer.should_stop = True

        def on_train_batch_end(self, trainer, module, *_):
            self.compiled = all(update.is_compiled for update in module.active_updates)

        def on_train_end(self, trainer, module):
            report = {"weights": tensors(module), "counts": (module.env_steps, module.updates)}
            report |= {name: getattr(self, name) for name in ("start", "batches", "compiled")}
            torch.save(report, f"{self.name}-{trainer.global_rank}.pt")

    class RankOneTrips(PPOModule):
        def losses(self, batch, outputs):
            trips = self.global_rank == 1 and self.updates >= 3
            return {**super().losses(batch, outputs), "approx_kl": torch.tensor(float(trips))}

    def by_rank():
        rank = torch.distributed.get_rank()
        return Counter(length=3 + 20 * rank, label=10 * rank)

    def keeping_minibatches(module_class, **settings):
        class Keeps(module_class):
            def learn(self, batch):
                report = next(each for each in self.trainer.callbacks if isinstance(each, Report))
                report.batches.append(batch.clone().to_dict())
                super().learn(batch)

        return lambda: Keeps(batch_size=8, hidden_sizes=[8], compiled=True, **settings)

    REPLAY = {"rollout_steps": 2, "warmup_steps": 30, "replay_ratio": 3}
    RUNS = {
        "sac": (keeping_minibatches(SACModule, normalize_rewards=True), {"env": "Pendulum-v1", **REPLAY}),
        "dqn": (keeping_minibatches(DQNModule, target_update_interval=50), {"prioritized": True, **REPLAY}),
        # Rank 0 has a whole sequence after 3 steps of each env, and rank 1 after 21.
        "late": (keeping_minibatches(R2D1Module, recurrent=4), REPLAY | {"env": by_rank, "replay_ratio": 48}),
        "eager": (lambda: small_ppo(encoder=NormEncoder, normalize_rewards=True), {"num_workers": 1}),
        "lstm": (lambda: small_ppo(recurrent=8, compiled=True), {}),
        "batchnorm": (lambda: A2CModule(encoder=NormEncoder, compiled=True), {}),
        "two": (lambda: TwoOptimizers(compiled=True), {}),
        "moments": (lambda: small_ppo(normalize_observations=True), {"env": by_rank, "wait_reset": True}),
        "kl": (lambda: small_ppo(RankOneTrips, target_kl=0.1), {}),
        "stop": (small_ppo, {}),
    }
    if __name__ == "__main__":
        strategy, *names = sys.argv[1:]
        for name in names:
            module, data = RUNS[name][0](), small_data(total_steps=256, seed=None, **RUNS[name][1])
            callbacks = Report(name), Evaluation(episodes=2), Snapshot(dirpath=name, mode="best")
            trainer(*callbacks, strategy=strategy, devices=2).fit(module, data)
            if strategy != "ddp":
                torch.save({"weights": tensors(module), "steps": module.env_steps}, "parent.pt")
"""
NAMES = ["eager", "lstm", "batchnorm", "two", "moments", "kl", "stop"]
REPLAY_NAMES = ["sac", "dqn", "late"]
pytestmark = pytest.mark.xdist_group("ddp")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_script(SCRIPT, "ddp", *NAMES, *REPLAY_NAMES)
    return {
        name: [torch.load(folder / f"{name}-{rank}.pt") for rank in range(2)] for name in NAMES + REPLAY_NAMES
    }


@pytest.mark.parametrize("name", NAMES)
def test_ranks_end_with_equal_weights_and_counts_from_different_data(reports, name):
    first, second = reports[name]
    assert are_identical(first["weights"], second["weights"])
    assert not are_identical(first["weights"], first["start"])
    assert first["counts"] == second["counts"]
    assert first["counts"][0] == sum(batch["valid"].sum() for batch in first["batches"] + second["batches"])
    for field in ("observation", "action"):
        assert not torch.equal(first["batches"][0][field], second["batches"][0][field])
    assert first["compiled"] == second["compiled"] == (name in ("lstm", "batchnorm", "two"))


@pytest.mark.parametrize("name", REPLAY_NAMES)
def test_ranks_with_replay_keep_the_ratio_and_end_with_equal_weights_and_targets(reports, name):
    first, second = reports[name]
    assert are_identical(first["weights"], second["weights"])
    assert not are_identical(first["weights"], first["start"])
    assert first["counts"] == second["counts"] == (256, (256 - 30) * 3 // (2 * 8))
    assert not torch.equal(first["batches"][0]["observation"], second["batches"][0]["observation"])
    assert first["compiled"] and second["compiled"]


def test_ranks_that_see_0_and_10_hold_the_pooled_moments(reports):
    batches = [batch for report in reports["moments"] for batch in report["batches"]]
    rows = torch.cat([batch["observation"][batch["valid"]] for batch in batches]).double()
    weights = reports["moments"][0]["weights"]
    assert rows[:, 0].unique().tolist() == [0, 10]
    torch.testing.assert_close(weights["policy.encoder.inputs.0.moments.mean"], rows.mean(0))
    torch.testing.assert_close(weights["policy.encoder.inputs.0.moments.variance"], rows.var(0, correction=0))


def test_one_ranks_decision_stops_both(reports):
    assert reports["kl"][0]["counts"] == (256, 3)
    assert reports["stop"][0]["counts"] == (128, 8)


def test_the_parent_of_spawned_ranks_gets_the_trained_module():
    run_script(SCRIPT, "ddp_spawn", "eager")
    parent = torch.load("parent.pt")
    assert are_identical(parent["weights"], torch.load("eager-1.pt")["weights"])
    assert parent["steps"] == 256
