"""Input as people write it."""

import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_lightning import DDPGModule, PPOModule, load
from rl_lightning.core import configs
from tests.support.cli import SHORT, cli, last


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"1e6": 10**6, "1_000_000": 10**6, "2.5e4": 25_000, "3e-4": 0.0003, "-1E+2": -100}.items(),
        *{
            "010": 10,
            "1.0": 1.0,
            ".5": 0.5,
            "1:30": "1:30",
            "2024-01-01": "2024-01-01",
            "'1e6'": "1e6",
        }.items(),
    ],
)
def test_numbers(text, value):
    (parsed,) = configs.parse(f"key: {text}", "test").values()
    assert (parsed, type(parsed)) == (value, type(value))


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("01e_.:-$'\"\n é"),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("1e a"), inner),
        max_leaves=6,
    ),
    st.booleans(),
)
def test_what_is_written_reads_back(value, on_one_line):
    assert configs.parse(configs.dump(value, on_one_line=on_one_line), "test") == value


def test_a_windows_file_and_numbers_in_any_spelling_train():
    lines = [
        "model:",
        "",
        "  init_args: {learning_rate: 3e-4, batch_size: 1_0, hidden_sizes: [1e1]}",
        "data:",
    ]
    lines += ["  env: Pendulum-v1", "  env_kwargs: {g: 1e1}", "  rollout_steps: 1e1", "", ""]
    Path("my config.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    cli(f"fit --config 'my config.yaml' {SHORT} --trainer.max_steps 2e0 --seed_everything 1_000")
    module = load(last(0))
    assert (module.batch_size, module.hidden_sizes, module.env_steps) == (10, (10,), 160)
    assert module.task["kwargs"] == {"g": 10} and module.init_arguments["learning_rate"] == 0.0003


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize("command", ["fit --config", "sweep"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data:\n  env: A\n  env: B\n", "'env' twice, on lines 2 and 3"),
        ("# " + "x" * 1_000_000, "over 1 MB"),
        (LAUGHS, "aliases .* expand"),
        ("a: &a [*a]", "alias inside its own anchor"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("data:\n\tenv: A", "line 2 .* Indent with spaces"),
        ("a: !!python/object/apply:os.mkdir [made]", "not valid YAML"),
        ("- a list", "key: value"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused_at_once(command, content, message):
    Path("bad.yaml").write_text(content)
    started = time.process_time()
    with pytest.raises(SystemExit, match=message):
        cli(f"{command} bad.yaml")
    assert time.process_time() - started < 3 and [path.name for path in Path().iterdir()] == ["bad.yaml"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.gama 1", "PPOModule has no setting 'gama'. Did you mean 'gamma'"),
        ("--model DDPGModule --model.tua 1", "Did you mean 'tau'"),
        ("--data.totl_steps 1", "Did you mean 'data.total_steps'"),
        ("--learning_rate 1", "Did you mean 'model.learning_rate'"),
        ("--presett ppo-cartpole", "Did you mean 'preset'"),
        ("--config '{data: {totl_steps: 1}}'", "Did you mean 'data.total_steps'"),
        ("--config '{modle: {gamma: 1}}'", "Did you mean 'model.gamma'"),
        ("--config '{model: {class_pth: A2CModule}}'", "Did you mean 'class_path'"),
        ("--model rl_lightning.PPOModul", "Did you mean 'PPOModule'"),
        ("--model sac", "Did you mean 'SACModule'"),
        ("--trainer.callbacks+=AsyncThrotle", "Did you mean 'AsyncThrottle'"),
        ("--trainer.callbacks+=Video --trainer.callbacks.gapp 1", "Did you mean 'gap'"),
        ("--model.gamma 0,9", "model.gamma takes float values, not '0,9'"),
    ],
)
def test_a_misspelling_gets_the_nearest_match(flags, message):
    with pytest.raises(SystemExit, match=message):
        cli(f"fit {flags}")


@pytest.mark.parametrize("module_class", [PPOModule, DDPGModule])
def test_a_misspelt_argument_in_python_does_too(module_class):
    with pytest.raises(TypeError, match=f"{module_class.__name__} has no .* Did you mean 'learning_rate'"):
        module_class(learnin_rate=1)
