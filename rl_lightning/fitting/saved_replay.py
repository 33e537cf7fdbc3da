"""The replay files that belong to a checkpoint: one for each rank, beside it."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_lightning.core.files import replacing
from rl_lightning.core.notices import logger
from rl_lightning.fitting.lightning import pl

RECORD_KEY = "replay"
_PATTERN = f"replay-{'[0-9]' * 9}*-{'[0-9a-f]' * 8}-rank*.npz"


def write(trainer: pl.Trainer, module: Any, folder: Path) -> dict[str, Any]:
    """Returns the record by which a checkpoint names the files, once every rank's is whole.

    The name is new, so the files of the checkpoint before stay until this one has replaced it.
    """
    name = trainer.strategy.broadcast(f"replay-{module.env_steps:09d}-{uuid.uuid4().hex[:8]}")
    record = {"name": name, "folder": str(folder), "ranks": trainer.world_size, "env_steps": module.env_steps}
    with replacing(folder / _file_name(record, trainer.global_rank)) as partial, partial.open("wb") as file:
        module.source.save_replay(file)
    trainer.strategy.barrier()
    return record


def files_in(folder: Path, but: dict[str, Any] | None = None) -> Iterator[Path]:
    return (path for path in folder.glob(_PATTERN) if not (but and path.name.startswith(but["name"])))


def resume(trainer: pl.Trainer, module: Any, record: dict[str, Any]) -> None:
    """The checkpoint's own folder comes first, since it may have been moved or copied."""
    folders = [Path(str(trainer.ckpt_path)).parent, Path(record["folder"])]
    name = _file_name(record, min(trainer.global_rank, record["ranks"] - 1))
    path = next((folder / name for folder in folders if (folder / name).is_file()), None)
    if module.sum_over_ranks(path is None)[0]:
        if trainer.is_global_zero:
            logger.warning(f"The checkpoint's replay, {record['name']}-*.npz, is not in {folders[0]}.")
    elif record["ranks"] != trainer.world_size:
        raise ValueError(
            f"{path} is from a run of {record['ranks']} ranks, but this one has {trainer.world_size}. "
            "To resume with an empty replay, move those files away."
        )
    else:
        module.source.resume_replay(path)


def _file_name(record: dict[str, Any], rank: int) -> str:
    return Path(f"{record['name']}-rank{rank}.npz").name
