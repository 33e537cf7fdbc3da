"""What a run's folder says of earlier attempts, and making it ready for the next."""

import re
from typing import Any

from rl_lightning.core import configs, redaction
from rl_lightning.core.files import first_unused, replacing
from rl_lightning.experiments import run_config
from rl_lightning.experiments.results import records
from rl_lightning.experiments.sweeps.variants import Trial, overlaid

LOG = "output.log"
_BUDGETS = re.compile(r"data\.total_steps|trainer\.max_(steps|epochs|time)")
# These change neither what is learnt nor how it is scored.
_OPERATIONAL = re.compile(
    r"snapshot\..*|data\.(affinity|num_workers|worker_.*|sampler_device)|model\.compiled"
    r"|trainer\.(accelerator|default_root_dir|enable_(progress_bar|model_summary)|log_every_n_steps)"
)


def state_of(trial: Trial) -> str:
    """Finished, unfinished or new. Refuses to pass off a run of other settings as this one."""
    former = records.read(trial.folder / records.VARIANT)
    if not former:
        if trial.folder.is_dir() and any(not path.name.startswith(".") for path in trial.folder.iterdir()):
            raise ValueError(f"{trial.folder} holds something that no sweep made. Choose another folder.")
        return "new"
    state = records.read_status(trial.folder).get("state")
    before, now = (
        run_config.settings_in(each, trial.folder)
        for each in (former["config"], records.as_stored(trial.config))
    )
    if configs.flatten(before).get("model") == configs.flatten(now).get("model"):  # The sweep's own class.
        before = run_config.for_its_module(before)
    before, now = configs.flatten(before), configs.flatten(now)
    changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    changed = [key for key in changed if not _OPERATIONAL.fullmatch(key)]
    for key in changed if state == "finished" or _has_snapshot(trial) else []:
        if not _BUDGETS.fullmatch(key):
            old, new = (each.get(key, "its default") for each in (before, now))
            raise ValueError(
                f"{trial.folder} was trained with {key}={old}, and the sweep now asks for {new}. Choose "
                "another folder, or move that one away."
            )
    return "finished" if state == "finished" and not changed else "unfinished"


def prepare(trial: Trial, affinity: str | None) -> list[str]:
    """Returns the arguments of its `fit`."""
    folder, resumes = trial.folder.absolute(), _has_snapshot(trial)
    if not resumes and (folder / "config.yaml").exists():
        aside = first_unused(lambda number: folder / f".attempt-{number}")
        aside.mkdir()
        for path in [path for path in folder.iterdir() if not path.name.startswith(".")]:
            path.rename(aside / path.name)
    is_private = redaction.redact_env_kwargs(trial.config) != trial.config
    records.write(folder / records.VARIANT, {"variant": trial.variant, "config": trial.config}, is_private)
    records.write_status(folder, "starting")
    # A resumed run's config has the slot of its last attempt.
    defaults: dict[str, Any] = {
        "data": {"affinity": "auto"},
        "trainer": {"accelerator": "auto", "devices": "auto", "enable_progress_bar": False},
    }
    config = overlaid(overlaid(defaults, trial.config), {"data.affinity": affinity} if affinity else {})
    with replacing(folder / ".asked.yaml", is_private) as partial:
        partial.write_text(configs.dump(config), encoding="utf-8")
    return ["fit", f"--config={folder / '.asked.yaml'}", f"--run_dir={folder}", *["--resume"] * resumes]


def conclude(trial: Trial, exit_status: int, was_stopped: bool, cause: str | None) -> dict[str, Any]:
    """The run's status, completed where its process could not do that."""
    status = records.read(trial.folder / records.STATUS)
    state = status.get("state")
    if state in ("starting", "running") or (state == "finished" and exit_status and not was_stopped):
        facts = {key: value for key, value in status.items() if key not in ("version", "state", "host")}
        if was_stopped:
            state = "stopped"
        elif exit_status or state != "starting":
            state, facts["error"] = "failed", cause or _last_words(trial, exit_status)
        elif trial.config.get("trainer", {}).get("fast_dev_run"):
            state = "finished"
        else:
            state, facts["error"] = "failed", "it ended before training"
        records.write_status(trial.folder, state, **facts)
    return records.read(trial.folder / records.STATUS)


def _has_snapshot(trial: Trial) -> bool:
    return (trial.folder / "snapshots" / "last.ckpt").is_file()


def _last_words(trial: Trial, exit_status: int) -> str:
    if exit_status < 0:
        return f"killed by signal {-exit_status}" + ", perhaps for lack of memory" * (exit_status == -9)
    with (trial.folder / LOG).open("rb") as file:
        file.seek(max(file.seek(0, 2) - 8000, 0))
        lines = file.read().decode(errors="replace").rpartition("\n$ ")[2].splitlines()
    errors = [line for line in lines if re.match(r"rl-lightning: error: |[\w.]*(Error|Exception)\b", line)]
    return errors[-1].removeprefix("rl-lightning: error: ") if errors else f"exit status {exit_status}"
