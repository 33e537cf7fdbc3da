"""Logs the films that a module makes of its own work."""

from pathlib import Path
from urllib.parse import quote

import numpy as np

from rl_lightning.core.files import replacing
from rl_lightning.core.log import logger
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.seeding import seeded_globals
from rl_lightning.training.algorithm import Algorithm
from rl_lightning.training.lightning.checkpoints import run_directory
from rl_lightning.training.lightning_package import Trainer, pl

_LEAST_HEIGHT = 128
_MILLISECONDS_A_FRAME = 250


class Pictures(pl.Callback):
    """After each epoch of a run that has a logger: a GIF in its folder, and the same in the logger."""

    def setup(self, trainer: Trainer, module: Algorithm, stage: str) -> None:
        self._folder = run_directory(trainer) / "pictures"

    def on_train_epoch_end(self, trainer: Trainer, module: Algorithm) -> None:
        if (
            not (trainer.is_global_zero and trainer.loggers)
            or trainer.fast_dev_run
            or module.latest_batch is None
        ):
            return
        # Training must draw as it would have.
        with acting_mode(module), seeded_globals(module.env_steps, module.device):
            films = module.pictures(module.latest_batch)
        for name, film in films.items():
            frames = film.cpu().numpy()
            path = self._folder / f"{quote(name, safe='')}-{module.env_steps:09d}.gif"
            try:
                write_gif(path, frames)
            except OSError as error:  # No picture is worth a run.
                logger.warning(f"There is no picture of env step {module.env_steps:,}: {error!r}")
                continue
            for each in trainer.loggers:
                _show(each, f"pictures/{name}", frames, path, module.env_steps)


def _show(target: pl.loggers.Logger, name: str, frames: np.ndarray, path: Path, step: int) -> None:
    if isinstance(target, pl.loggers.TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # TensorBoard plays a GIF that is logged as an image. Its writer's own `add_video` needs moviepy.
        image = Summary.Image(
            height=frames.shape[1], width=frames.shape[2], encoded_image_string=path.read_bytes()
        )
        summary = Summary(value=[Summary.Value(tag=name, image=image)])
        target.experiment._get_file_writer().add_summary(summary, step)
    elif hasattr(target, "log_video"):
        target.log_video(name, [str(path)], step=step)


def write_gif(path: Path, frames: np.ndarray) -> None:
    """`frames` are `[T, height, width, 3]` bytes. Small ones are enlarged, without blurring."""
    from PIL import Image

    zoom = -(-_LEAST_HEIGHT // frames.shape[1])
    first, *rest = (Image.fromarray(frame) for frame in frames.repeat(zoom, 1).repeat(zoom, 2))
    with replacing(path) as partial:
        first.save(partial, "GIF", save_all=True, append_images=rest, duration=_MILLISECONDS_A_FRAME, loop=0)
