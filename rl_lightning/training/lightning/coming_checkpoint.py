"""The checkpoint that a run is about to restore, for whatever must know of it during `setup`."""

import traceback
from typing import Any

from rl_lightning.training.lightning import lifecycle
from rl_lightning.training.lightning.package import pl


def coming_checkpoint(trainer: pl.Trainer) -> tuple[dict[str, Any], Any] | None:
    """Its content and its path. Lightning sets `trainer.ckpt_path` only once the networks are built."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is pl.Trainer._run.__code__)
    arguments = next((frame.f_locals for frame in frames), {})
    if not (path := arguments.get("ckpt_path")):
        return None
    lifecycle.install(trainer)  # For its way of reading checkpoints.
    options = {name: arguments[name] for name in arguments.keys() & {"weights_only"}}
    return trainer.strategy.checkpoint_io.load_checkpoint(path, **options), path
