"""The replay files that belong to a checkpoint: an index for each rank, beside it, and the parts of those."""

import contextlib
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from rl_lightning.core.files import lack_of_room
from rl_lightning.core.log import logger
from rl_lightning.data.replay.files import PARTS_FOLDER
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning_package import Trainer

RECORD_KEY = "replay"
_STEM = f"{'[0-9]' * 9}*-{'[0-9a-f]' * 8}-rank*.npz"


class Written(NamedTuple):
    record: dict[str, Any]
    """By which a checkpoint names the files."""
    paths: frozenset[Path]
    """Those of all ranks."""
    nbytes: int


def write(trainer: Trainer, module: Algorithm, folder: Path, is_optional: bool) -> Written | None:
    """Returns once every rank's files are whole, or with None if an optional replay finds no room.

    Their names are new, so the files of the checkpoint before stay until this one has replaced it.
    """
    name = trainer.strategy.broadcast(f"replay-{module.env_steps:09d}-{uuid.uuid4().hex[:8]}")
    record = {"name": name, "folder": str(folder), "ranks": trainer.world_size, "env_steps": module.env_steps}
    stream: Any = trainer.train_dataloader
    try:
        paths = stream.save(folder / _file_name(record, trainer.global_rank), is_optional)
    except OSError as error:
        if not (is_optional and lack_of_room(error)):
            raise
        paths = []
    of_ranks = module.ranks.gather({path: path.stat().st_size for path in paths})
    if all(of_ranks):
        sizes = {path: size for each in of_ranks for path, size in each.items()}
        return Written(record | {"is_optional": is_optional}, frozenset(sizes), sum(sizes.values()))
    for path in files_in(folder):
        if name.removeprefix("replay-") in path.name:
            path.unlink(missing_ok=True)
    trainer.strategy.barrier()
    return None


def files_in(folder: Path) -> list[Path]:
    """Indices come first, so that removing them in order never leaves one without its parts."""
    return [*folder.glob(f"replay-{_STEM}"), *folder.glob(f"{PARTS_FOLDER}/{_STEM}")]


def remove(folder: Path, but: Written | None = None) -> None:
    for path in files_in(folder):
        if but is None or path not in but.paths:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        (folder / PARTS_FOLDER).rmdir()


def resume(trainer: Trainer, module: Algorithm, record: dict[str, Any]) -> None:
    """The checkpoint's own folder comes first, since it may have been moved or copied."""
    if module.source.plan.is_offline:
        return
    folders = [Path(str(trainer.ckpt_path)).parent, Path(record["folder"])]
    name = _file_name(record, min(trainer.global_rank, record["ranks"] - 1))
    path = next((folder / name for folder in folders if (folder / name).is_file()), None)
    if module.sum_over_ranks(path is None)[0] or path is None:
        problem = f"The checkpoint's replay, {record['name']}-*.npz, is not in {folders[0]}."
    elif record["ranks"] != trainer.world_size:
        problem = f"{path} is from a run of {record['ranks']} ranks, but this one has {trainer.world_size}."
        if not record.get("is_optional"):
            raise ValueError(f"{problem} To resume with an empty replay, move those files away.")
    else:
        module.source.resume_replay(path)
        return
    if trainer.is_global_zero:
        logger.warning(problem)


def _file_name(record: dict[str, Any], rank: int) -> str:
    return Path(f"{record['name']}-rank{rank}.npz").name
