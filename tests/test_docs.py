import re
from pathlib import Path

from tests.helpers import run_script

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_customising_page_runs_as_a_script():
    printed = run_script(
        "\n".join([*python_blocks("docs/customising.md"), "print(sorted(module.step_metrics))"])
    )
    assert "'loss/reward', 'loss/small_values'" in printed


def test_the_replay_page_runs_as_a_script():
    printed = run_script("\n".join([*python_blocks("docs/replay.md"), "print(sorted(module.step_metrics))"]))
    assert "'loss/conservative'" in printed


def test_the_scale_page_runs_as_a_script():
    assert run_script("\n".join([*python_blocks("docs/scale.md"), "print(data.plan.is_async)"])).endswith("True\n")


def test_the_readmes_examples_run():
    first, second = python_blocks("README.md")
    assert second.count("1e6") == 1
    printed = run_script("\n".join([first, second.replace("1e6", "4096"), "print(action.shape)"]))
    assert printed.endswith("(3,)\n")
