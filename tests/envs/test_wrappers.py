"""The `wrappers` argument, wherever an env is made."""

import functools
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium.wrappers import ClipReward, FrameStackObservation, RecordEpisodeStatistics, TimeLimit, vector

import rl_lightning
from rl_lightning import DQNModule, MultiTaskDataModule, OfflineDataModule, SACModule, SamplerDataModule, load
from rl_lightning.callbacks import Evaluation, Snapshot, Transfer, Video
from rl_lightning.envs.maker import EnvMaker, maker_of_task
from tests.support.cli import cli, last
from tests.support.envs import Tasks
from tests.support.helpers import Batches, KeepReplay, collect, fit, small_data, small_ppo, trainer

pytestmark = pytest.mark.usefixtures("no_kernels")

ENV = "CartPole-v1"
THREE_STEPS = functools.partial(TimeLimit, max_episode_steps=3)
SHORT = (
    "--data.num_envs 2 --data.rollout_steps 16 --data.total_steps 32 --model.batch_size 16 "
    "--evaluation.episodes 1 --trainer.accelerator cpu --seed_everything 0"
)


class Pay(gymnasium.RewardWrapper):
    """It leaves the spaces as they are, so that only the scores show whether it is there."""

    def __init__(self, env, amount=10.0, api_key=None):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return self.amount

    def set_amount(self, amount):
        self.amount = amount

    def compute_reward(self, achieved, desired, info):
        return np.full(len(achieved), self.amount)


def pay_seven(env):
    return Pay(env, 7.0)


PAID = [THREE_STEPS, Pay]  # Episodes score 30.


def score(module, data, *callbacks, **options):
    (scores,) = trainer(*callbacks).test(module, data, verbose=False, **options)
    return next(value for name, value in scores.items() if name.endswith("/return"))


def saved(wrappers, env=ENV):
    fit(None, small_data(env, wrappers=wrappers, total_steps=32), Snapshot(dirpath="run"))
    return "run/last.ckpt"


@pytest.mark.parametrize(
    ("wrappers", "reward"),
    [
        ([Pay], 10),
        (Pay, 10),
        ([pay_seven], 7),
        ([lambda env: Pay(env, 2.0)], 2),
        ([functools.partial(Pay, amount=2.0)], 2),
        (f"{__name__}.Pay", 10),
        ([f"{__name__}:pay_seven"], 7),
        ([{"class_path": f"{__name__}.Pay", "init_args": {"amount": 2.0}}], 2),
        ([{f"{__name__}.Pay": {"amount": 2.0}}], 2),
        ([{f"{__name__}.Pay": None}], 10),
        ([Pay, {"gymnasium.wrappers.ClipReward": {"max_reward": 4}}], 4),
        ([{"gymnasium.wrappers.ClipReward": {"max_reward": 4}}, Pay], 10),
    ],
)
def test_each_form_wraps_the_env_with_the_first_innermost(wrappers, reward):
    env = EnvMaker(ENV, None, wrappers).make(1)
    env.reset()
    assert env.step(0)[1] == reward


def test_a_list_becomes_the_tuple_that_a_wrapper_insists_on():
    env = EnvMaker(ENV, None, [{"gymnasium.wrappers.ReshapeObservation": {"shape": [2, 2]}}]).make(1)
    assert env.reset()[0].shape == (2, 2)


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        (["FlattenObservation"], "Did you mean 'gymnasium.wrappers.FlattenObservation'"),
        (["gymnasium.wrappers.FrameStack"], "Did you mean 'gymnasium.wrappers.FrameStackObservation'"),
        (["nowhere.Wrapper"], "is not an importable"),
        ([{"os.mkdir": None}], "neither a wrapper class nor a function that takes an env"),
        (["numpy.save"], "neither a wrapper class nor a function that takes an env"),
        ([{f"{__name__}.Pay": None, "amount": 1}], "with the arguments indented beneath it"),
        ([{f"{__name__}.Pay": 1}], "must be a dict of names and values"),
        ([{f"{__name__}.Pay": {"amuont": 1}}], "Pay, of the wrappers, .* Did you mean 'amount'"),
        ([FrameStackObservation], "missing a required argument: 'stack_size'"),
        ([Pay(gymnasium.make(ENV))], "For arguments, use functools.partial"),
    ],
)
def test_a_bad_entry_is_refused_at_once(wrappers, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SamplerDataModule(ENV, wrappers=wrappers)


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        (ENV, lambda env: None, "gave None. It must return the env"),
        (ENV, gymnasium.wrappers.GrayscaleObservation, "GrayscaleObservation, of the wrappers, cannot wrap"),
        (ENV, ClipReward, "ClipReward, of the wrappers, cannot wrap.*cannot be None"),
        (ENV, vector.ClipReward, "is a single env.*use gymnasium.wrappers.ClipReward"),
        ("rl_lightning/POMDP-v0", ClipReward, "is a vector env.*use gymnasium.wrappers.vector.ClipReward"),
        ("rl_lightning/POMDP-v0", vector.FlattenObservation, "cannot wrap POMDP.*SAME_STEP"),
        ("rl_lightning/POMDP-v0", Pay, "use a subclass of gymnasium.vector.VectorWrapper"),
    ],
)
def test_one_that_does_not_fit_the_env_is_refused(env, wrapper, message):
    with pytest.raises((ValueError, TypeError), match=message):
        EnvMaker(env, None, [wrapper]).make(1)


def test_a_vector_env_takes_vector_wrappers():
    wrappers = [
        {"gymnasium.wrappers.vector.ReshapeObservation": {"shape": [2, 2]}},
        functools.partial(vector.ClipReward, max_reward=0.5),
    ]
    batch = collect(lambda num_envs: gymnasium.make_vec(ENV, num_envs), wrappers=wrappers)
    assert batch["next_observation"].shape[2:] == (2, 2) and (batch["reward"][batch["valid"]] == 0.5).all()


@pytest.mark.parametrize("sampler", ["serial", "parallel", "batched"])
def test_training_is_wrapped_in_any_process(sampler):
    batch = collect(ENV, wrappers=[THREE_STEPS, lambda env: Pay(env, 2.0)], sampler=sampler)
    assert (batch["reward"] == 2).all() and batch["truncated"][2::3].all()


def test_tasks_transfers_and_hindsight_see_the_wrapped_env():
    data = MultiTaskDataModule(Tasks, wrappers=[Pay], rollout_steps=8, total_steps=16, held_out=0)
    fit(None, data, Transfer(step=0, method="set_amount", args=[3.0]), seen := Batches())
    assert (seen.batches[0]["reward"] == 3).all()

    data = small_data("rl_lightning/PointGoal-v0", wrappers=[Pay], hindsight=1.0, warmup_steps=64)
    fit(SACModule(hidden_sizes=[8]), data, kept := KeepReplay())
    assert (kept.replay.sample(16, np.random.default_rng(0))[0]["reward",] == 10).all()


@pytest.mark.parametrize(
    ("wrappers", "expected"),
    [
        (PAID, 30),
        ([*PAID, functools.partial(ClipReward, max_reward=2)], 30),
        ([THREE_STEPS, RecordEpisodeStatistics, Pay], 3),
    ],
)
def test_scores_follow_the_rule_for_any_wrapped_env(wrappers, expected):
    assert score(small_ppo(), small_data(wrappers=wrappers)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env": ENV}, 30),
        ({"env": lambda: gymnasium.make(ENV)}, 30),
        ({"wrappers": [THREE_STEPS]}, 3),
        ({"env": lambda: pay_seven(THREE_STEPS(gymnasium.make(ENV))), "wrappers": []}, 21),
    ],
)
def test_an_evaluation_has_the_wrappers_of_training_unless_it_is_given_others(settings, expected):
    assert score(small_ppo(), small_data(wrappers=PAID), Evaluation(episodes=1, **settings)) == expected


def test_an_env_is_not_wrapped_twice_unasked():
    with pytest.raises(ValueError, match="has a Pay already"):
        score(small_ppo(), small_data(wrappers=PAID), Evaluation(env=lambda: Pay(gymnasium.make(ENV))))


def test_a_film_shows_the_wrapped_env():
    drawn = []

    class Drawing(gymnasium.Wrapper):
        def render(self):
            drawn.append(self)
            return np.zeros((200, 200, 3), np.uint8)

    pytest.importorskip("imageio_ffmpeg")
    fit(None, small_data(wrappers=[THREE_STEPS, Drawing], total_steps=32), Video(dirpath="films", env=ENV))
    assert len(drawn) == 1 + 3  # A trial, and an episode.


@pytest.mark.parametrize("env", [None, ENV])
def test_a_checkpoint_plays_in_its_wrappers_until_it_is_given_others(env):
    path = saved([THREE_STEPS, pay_seven])
    assert score(load(path), SamplerDataModule(env)) == 21
    assert score(small_ppo(), SamplerDataModule(env), ckpt_path=path) == 21
    assert score(load(path), SamplerDataModule(env, wrappers=[THREE_STEPS])) == 3
    assert score(load(path), SamplerDataModule(env, wrappers=[])) > 3
    trainer(seen := Batches()).fit(small_ppo(), small_data(env), ckpt_path=path)
    assert (seen.batches[0]["reward"] == 7).all()


def test_a_checkpoint_keeps_the_wrappers_of_an_env_that_it_cannot_name():
    module = load(saved(PAID, lambda: gymnasium.make(ENV)))
    assert score(module, SamplerDataModule(ENV)) == 30
    with pytest.raises(ValueError, match="Pass it as env"):
        score(module, SamplerDataModule())


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (lambda env: Pay(env), "it was a lambda"),
        (
            functools.partial(gymnasium.wrappers.TransformReward, func=lambda r: r),
            "TransformReward.*a lambda",
        ),
        (functools.partial(Pay, api_key="hunter2"), "Pay.*its api_key held a secret"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_asked_for(wrapper, message):
    path = saved([wrapper])
    assert b"hunter2" not in Path(path).read_bytes()
    with pytest.raises(ValueError, match=f"{message}.*wrappers="):
        score(load(path), SamplerDataModule(ENV))
    assert score(load(path), SamplerDataModule(wrappers=PAID)) == 30


@pytest.mark.parametrize(
    ("path", "kwargs", "message"),
    [
        ("unseen_wrappers:Wrapper", {}, "has not been imported from unseen_wrappers"),
        ("os:mkdir", {}, "neither a Gymnasium wrapper nor"),
        (f"{__name__}:saved", {}, "neither a Gymnasium wrapper nor"),
        ("gymnasium.wrappers:RecordVideo", {"video_folder": "made"}, "names code or a file"),
        (f"{__name__}:Pay", {"amount": "os.mkdir"}, "names code or a file"),
        (f"{__name__}:Pay", {"amount": {"__recipe__": "name", "path": "os:mkdir"}}, "is neither a network"),
    ],
)
def test_a_file_chooses_no_code_and_no_place_to_write(path, kwargs, message, monkeypatch, tmp_path):
    Path("unseen_wrappers.py").write_text("open('made', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=message):
        maker_of_task(
            {"env": ENV, "kwargs": {}, "wrappers": [{"class_path": path, "init_args": kwargs}]}, None
        )
    assert not Path("made").exists()


def test_arrays_among_the_arguments_are_stored():
    bound = np.ones(1, np.float32)
    wrapper = functools.partial(gymnasium.wrappers.RescaleAction, min_action=-bound, max_action=5 * bound)
    task = json.loads(json.dumps(EnvMaker("Pendulum-v1", None, [wrapper]).task()))
    assert maker_of_task(task, None).make(1).action_space.high == 5


def test_a_data_set_keeps_its_wrappers():
    pytest.importorskip("minari")
    stacked = [*PAID, functools.partial(FrameStackObservation, stack_size=2)]
    folder = rl_lightning.collect("set", load(saved(stacked)), episodes=4, seed=0)
    assert "env_spec" not in json.loads((folder / "data" / "metadata.json").read_text())
    for env in (None, ENV):
        assert score(DQNModule(hidden_sizes=[8]), OfflineDataModule(folder, env=env)) == 30
    assert score(DQNModule(hidden_sizes=[8]), OfflineDataModule(folder, wrappers=stacked[::2])) == 3
    module = fit(DQNModule(hidden_sizes=[8]), OfflineDataModule(folder, total_steps=2))
    assert score(module, SamplerDataModule()) == 30


def test_a_config_names_them_for_every_command(capsys):
    Path("zoo.yaml").write_text(
        "data:\n"
        "  wrappers:\n"
        "    - gymnasium.wrappers.TimeLimit:\n"
        "        max_episode_steps: 3\n"
        f"    - class_path: {__name__}.Pay\n"
        "      init_args: {amount: 2e0}\n"
    )
    cli(f"fit {SHORT} --config zoo.yaml --data.wrappers+ gymnasium.wrappers.FlattenObservation")
    assert len(load(last(0)).task["wrappers"]) == 3
    limit = "'[gymnasium.wrappers.TimeLimit: {max_episode_steps: 2}]'"
    for line, expected in {
        f"play {last(0)} --episodes 1": "return 6, length 3",
        f"play {last(0)} --episodes 1 --env CartPole-v0": "return 6, length 3",
        f"play {last(0)} --episodes 1 --wrappers {limit}": "return 2, length 2",
        f"test --ckpt_path {last(0)} --data.env {ENV}": " 6.0 ",
    }.items():
        capsys.readouterr()
        cli(line)
        assert expected in capsys.readouterr().out.replace("\n", " ")
    with pytest.raises(SystemExit, match=r"may name code to run, in data\.wrappers"):
        cli(f"fit {SHORT} --resume")
    cli("fit --config runs/version_0/config.yaml --resume --data.total_steps 64")
    assert load(last(0)).env_steps == 64


def test_a_scripts_wrapper_is_found_with_import(capsys):
    checkpoint = torch.load(path := saved(PAID), weights_only=False)
    checkpoint["state_dict"]["_extra_state"]["task"]["wrappers"][1]["class_path"] = "__main__:ScriptsPay"
    torch.save(checkpoint, path)
    Path("wrapping_script.py").write_text(f"from {__name__} import Pay\nclass ScriptsPay(Pay): pass\n")
    with pytest.raises(SystemExit, match=r"ScriptsPay was defined in the training script"):
        cli(f"play {path}")
    try:
        cli(f"play {path} --episodes 1 --import wrapping_script.py")
    finally:
        del sys.modules["wrapping_script"]
    assert "return 30," in capsys.readouterr().out


def test_secrets_stay_out_of_a_runs_files_but_its_private_config():
    wrappers = yaml.safe_dump([{f"{__name__}.Pay": {"api_key": "hunter2"}}], default_flow_style=True).strip()
    cli(f"fit {SHORT} --data.wrappers '{wrappers}'")
    holding = [path for path in Path("runs").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o077) for path in holding] == [("config.yaml", 0)]


@pytest.mark.parametrize("name", ["wrapper_class", "env_wrapper", "wrapper_kwargs"])
def test_stable_baselines_names_lead_to_it(name):
    with pytest.raises(TypeError, match="wrappers of the DataModule"):
        SamplerDataModule(**{name: None})
