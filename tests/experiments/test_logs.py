"""Logs from Stable-Baselines3, and logs that a person has saved again."""

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results

from rl_lightning import read_runs
from tests.support.runs import write


def points(path, metric="eval/return"):
    (run,) = read_runs(path)
    return np.array(run.curve(metric)).tolist()


def test_what_stable_baselines3_writes_is_read_as_it_reads_it():
    envs = make_vec_env("CartPole-v1", 2, monitor_dir="run/monitors")
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu")
    model.set_logger(logger := configure("run", ["csv"]))
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=100, n_eval_episodes=1, verbose=0)
    model.learn(256, callback=evaluation)
    envs.close()
    logger.close()
    episodes = load_results("run/monitors")
    assert points("run/monitors", "train/return") == [episodes.l.cumsum().tolist(), episodes.r.tolist()]
    assert read_runs("run/monitors")[0].env == "CartPole-v1"
    assert points("run") == [[200], [evaluation.last_mean_reward]]
    steps, returns = points("run", "train/return")
    assert steps == [128, 256] and returns[-1] == pytest.approx(episodes.r.mean())


def test_monitors_are_merged_by_time_and_seeds_are_grouped():
    write("ppo/seed0/0.monitor.csv", '#{"t_start": 100.0, "env_id": "None"}\nr,l,t\n1,10,1.5\n3,10,9.5\n')
    write("ppo/seed0/1.monitor.csv", '"#{""t_start"": 105.0";" ""env_id"": null}"\nR;L;T\n2;5;0,5\n')
    write("ppo/seed1/monitor.csv", "r,l,t\n1,10,7.5\n5,15,0.5\n")  # Appended to by a second run.
    write("a2c/seed0.monitor.csv", "r,l,t\n8,25,1\n")
    write("a2c/seed1.monitor.csv", "r,l,t\n6,25,1\n")
    assert points("ppo/seed0", "train/return") == [[10, 15, 25], [1, 2, 3]]
    assert [row[1:5] for row in read_runs(".").table()] == [("a2c", 2, 25, 7), ("ppo", 2, 25, 4)]


@pytest.mark.parametrize(
    "content",
    [
        "ENV_STEPS,EVAL/RETURN\n1000,1\n2000,1234.5\n",
        "My best run\n\nEnv Steps|Eval/Return\n1000|1\n2000|1234.5\n",
        "sep=;\nTime/Total_Timesteps;Eval/Mean_Reward\n1.000;1,0\n2.000;1.234,5\n",
        'diagnostics/cumsteps,returnaverage,stepsineval\n"1,000",1,5\n"2,000","1,234.5",5\n',
        "EXPL/NUM STEPS TOTAL\tEVAL/AVERAGE RETURNS\n1 000\t1\n2 000\t1 234,5\n",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(content):
    write("run/Progress.CSV", content)
    assert points("run") == points("run", "Eval/Return") == [[1000, 2000], [1, 1234.5]]
    assert [row.score for row in read_runs("run").table()] == [1234.5]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("env_steps;eval/return\n1000;1,234\n", "line 2, has '1,234' for eval/return"),
        ("env_steps;eval/return\n1.000;1\n", "line 2, has '1.000' for env_steps"),
        ("env_steps;eval/return\n1;1,5\n2;2.5\n", "line 2, has '1,5' for eval/return"),
        ("env_steps,eval/return,eval/return\n1,2,3\n", "2 columns that could be eval/return"),
        ("env_steps,Eval/Return,EVAL/RETURN\n1,2,3\n", "could be Eval/Return or EVAL/RETURN"),
        ("r,l,t\n1,,1\n", "line 2, has '' for l"),
        ("r,l,t\n1,1,4\n1,1,3\n1,1,2\n1,1,1\n", "not in the order of its episodes"),
    ],
)
def test_an_ambiguous_log_is_refused(content, problem):
    write("log.csv", content)
    with pytest.raises(ValueError, match=problem):
        read_runs("log.csv").table()


def test_metrics_that_differ_only_in_case_stay_apart():
    write("log.csv", "env_steps,q,Q\n1,2,3\n")
    assert (points("log.csv", "q"), points("log.csv", "Q")) == ([[1], [2]], [[1], [3]])
