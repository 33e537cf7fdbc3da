import csv
import json
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from rl_lightning import read_runs
from rl_lightning.callbacks import Evaluation, LearningCurve
from rl_lightning.experiments.results import statistics
from rl_lightning.experiments.results.logs import Curve
from tests.support.cli import cli
from tests.support.helpers import MemoryLogger, are_identical, fit, small_data, small_ppo
from tests.support.runs import make_run, write


def lines_of(figure, panel=0):
    return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[panel].lines}


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 1, 3, -50], 2), ([0, 0, 1, 2, 3, 4, 90, 99], 2.5)],
)
def test_the_interquartile_mean(values, expected):
    assert statistics.interquartile_mean(np.array(values, float)) == expected


def test_the_interval_is_the_bootstraps():
    # Of three draws from these, all are 0 in 8 of 27 cases, and all are 3 in 1 of 27, which is over 2.5%.
    assert np.ravel(statistics.estimate(np.array([[0.0, 3, 0]]))).tolist() == [1, 0, 3]
    _, low, high = statistics.estimate(np.random.default_rng(0).normal(size=(300, 30)))
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.98


def test_smoothing_looks_back_over_env_steps():
    curve = statistics.smoothed(Curve(np.array([10, 20, 30, 100]), np.array([1.0, 3, 8, 5])), 20)
    assert curve.values.tolist() == [1, 2, 5.5, 5]


def test_runs_are_grouped_by_what_varies_with_a_panel_per_env():
    for seed in range(2):
        make_run(f"runs/version_{seed}", [seed, 10 + seed], seed=seed)
        make_run(f"runs/version_{seed + 2}", [5, 20 + 2 * seed], seed=seed, gamma=0.9)
    make_run("runs/version_4", [1], env="Other-v0")
    runs = read_runs("runs")
    assert [row[:5] for row in runs.table()] == [
        ("Other-v0", "gamma=0.99", 1, 100, 1),
        ("Toy-v1", "gamma=0.9", 2, 200, 21),
        ("Toy-v1", "gamma=0.99", 2, 200, 10.5),
    ]
    figure = runs.plot()
    assert [axes.get_title() for axes in figure.axes] == ["Other-v0", "Toy-v1"]
    assert lines_of(figure, 1) == {
        "gamma=0.9": [[100, 5], [200, 21]],
        "gamma=0.99": [[100, 0.5], [200, 10.5]],
    }
    assert figure.axes[0].lines[0].get_color() == figure.axes[1].lines[1].get_color()
    assert [(row.group, row.runs) for row in runs.table(group_by="model")] == [("PPO", 1), ("PPO", 4)]


def test_crashed_seeds_are_shown_and_counted():
    make_run("runs/a", [10, 20, 30])
    make_run("runs/b", [2], "failed", seed=1, error="the simulator broke")
    make_run("runs/c", [], "running", seed=2)  # Nobody holds its folder: it was killed.
    runs = read_runs("runs")
    (row,) = runs.table()
    assert (row.runs, row.score, row.incomplete) == (3, 16, "2 failed")
    assert "the simulator broke" in str(runs.table()) and "runs/c: failed (killed)" in str(runs.table())
    figure = runs.plot()
    assert lines_of(figure)["PPO"] == [[100, 6], [200, 11], [300, 16]]
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines if line.get_marker() == "x"] == [
        [[100, 2]]
    ]
    assert legend_of(figure)[0] == "PPO (3 runs, 2 failed)"


@pytest.mark.parametrize(
    ("header", "metric"),
    [
        ("Diagnostics/CumSteps,ReturnAverage,Diagnostics/Iteration", "train/return"),
        ("Diagnostics/CumSteps,Return/Average,Diagnostics/StepsInEval", "eval/return"),
        ("expl/num steps total,eval/Average Returns,eval/num steps total", "eval/return"),
        ("exploration/num steps total,evaluation/Average Returns,Epoch", "eval/return"),
    ],
)
def test_old_results_plot_beside_new_ones(header, metric):
    for seed in range(2):
        write(f"old/ppo/run_{seed}/progress.csv", f"{header}\n0,nan,0\n100,{seed},1\n200,{4 + seed},2\n")
    make_run("new", [1, 9])
    assert read_runs("old")[0].curve(metric).steps.tolist() == [100, 200]
    figure = read_runs("old", "new").plot()
    assert len(figure.axes) == 1
    assert sorted(lines_of(figure).values()) == [[[100, 0.5], [200, 4.5]], [[100, 1], [200, 9]]]


def test_old_runs_are_grouped_by_their_own_settings():
    for index, (rate, seed) in enumerate([(0.1, 0), (0.1, 1), (0.2, 0)]):
        write(f"old/{index}/progress.csv", f"Diagnostics/CumSteps,ReturnAverage\n100,{index}\n")
        settings = {"algo": {"learning_rate": rate}, "env": {"id": "Hopper-v2"}, "run_ID": seed}
        write(f"old/{index}/params.json", json.dumps(settings))
    assert [row[:3] for row in read_runs("old").table()] == [
        ("Hopper-v2", "learning_rate=0.1", 2),
        ("Hopper-v2", "learning_rate=0.2", 1),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "env_steps,eval/return\r\n\r\n1e3,1\r\n,\r\n2_000,2.5\r\n\r\n".encode("utf-8-sig"),
        "env_steps\teval/return\n1000\t1\n2000\t2.5".encode("utf-16"),
        '\n"env_steps"; eval/return ;note\n2000;2.5;"a; b"\n1000;1;\n',
        "env_steps,eval/return,other\n1000,1,0\n2000,7,0\nenv_steps,eval/return,other\n2000,2.5,0\n3000,1",
    ],
)
def test_an_untidy_file_reads_as_a_clean_one(content):
    write("log.csv", content)
    assert np.array(read_runs("log.csv")[0].curve()).tolist() == [[1000, 2000], [1, 2.5]]


@pytest.mark.parametrize("logger", [TensorBoardLogger, CSVLogger])
def test_the_logs_of_a_plain_trainer_are_read(logger):
    memory = MemoryLogger()
    fit(None, small_data(steps_per_epoch=32), Evaluation(episodes=1), logger=[logger("logs"), memory])
    (run,) = read_runs("logs")
    assert dict(zip(*run.curve(), strict=True)) == memory.series("eval/return") != {}
    assert run.settings["model.n_epochs"] == 2


def test_the_command_writes_figures_and_tables_in_which_text_stays_text(capsys):
    for index, name in enumerate(["=1+$a_b$", "50% | <b>"]):
        make_run(f"my runs/{index}", [1, 2], env=name)
    cli("plot 'my runs' -o a.pdf -o 'out $X/a.svg' --out a.png --table t.csv --table t.tex --table t.md")
    assert "=1+$a_b$" in capsys.readouterr().out and "=1+$a_b$" in Path("out $X/a.svg").read_text()
    assert Path("a.png").read_bytes()[1:4] == b"PNG" and b"Type3" not in Path("a.pdf").read_bytes()
    with open("t.csv", newline="") as file:
        assert {row["env"] for row in csv.DictReader(file)} == {"'=1+$a_b$", "50% | <b>"}
    assert r"=1+\$a\_b\$" in Path("t.tex").read_text() and r"50% \| \<b\>" in Path("t.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("rnus", "Did you mean 'runs'"),
        ("empty", "holds no run"),
        ("runs --metric eval/retrun", "Did you mean 'eval/return'"),
        ("runs --group_by gama", "Did you mean 'gamma'"),
        ("runs --smoth 1", "Did you mean '--smooth'"),
        ("runs --out a.jpeg", "suffix must be"),
        ("comma.csv", "line 2, has '1,500' for eval/return"),
        ("steps.csv", "no column of env steps"),
        ("newer", "Upgrade rl_lightning"),
    ],
)
def test_bad_input(flags, message):
    make_run("runs/a", [1])
    make_run("newer", [1])
    write("newer/status.json", '{"version": 2}')
    Path("empty").mkdir()
    write("comma.csv", 'env_steps,eval/return\n1,"1,500"\n')
    write("steps.csv", "time,eval/return\n1,1\n")
    with pytest.raises(SystemExit, match=message):
        cli(f"plot {flags}")
    assert not Path("curves.png").exists()


def test_a_live_curve_has_every_logged_return_and_leaves_training_alone():
    def run(*callbacks):
        data = small_data(steps_per_epoch=32, total_steps=96)
        return fit(small_ppo(), data, Evaluation(episodes=1), *callbacks, logger=memory)

    memory, curve = MemoryLogger(), LearningCurve(path="curve.svg")
    watched = run(curve)
    assert curve.state_dict()["points"] == {
        name: memory.series(name) for name in ("train/return", "eval/return")
    }
    assert "eval/return" in Path("curve.svg").read_text() and are_identical(watched, run())
