"""The folder for a run's snapshots, films and figures, where none is given."""

from pathlib import Path

from rl_lightning.training.lightning.checkpoints import is_local
from rl_lightning.training.lightning.package import pl


def run_directory(trainer: pl.Trainer) -> Path:
    """TensorBoard's and the CSV logger have a folder a run. Others have one for all, and name the run."""
    first = trainer.logger
    if first is None:
        return Path(trainer.default_root_dir)
    if isinstance(first, pl.loggers.TensorBoardLogger | pl.loggers.CSVLogger):
        return Path(first.log_dir)
    root = first.save_dir if first.save_dir and is_local(first.save_dir) else trainer.default_root_dir
    version = f"version_{first.version}" if isinstance(first.version, int) else first.version
    return Path(root, str(first.name or ""), str(version or ""))
