"""Films of the policy as it learns."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from rl_lightning.callbacks import mp4, notebook_output
from rl_lightning.callbacks.evaluation import EpisodePlayer, episode_seeds
from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.files import make_writable_folder
from rl_lightning.core.log import logger
from rl_lightning.core.seeding import Stream
from rl_lightning.envs.maker import EnvLike
from rl_lightning.envs.wrappers import WrappersLike
from rl_lightning.training.lightning.checkpoints import run_directory
from rl_lightning.training.lightning_package import Trainer
from rl_lightning.training.module import RLModule


class _LongEnoughError(Exception):
    pass


class Video(EpisodePlayer):
    """Writes `step-N.mp4` every few epochs, at the end of a run, and in `validate` and `test`.

    It needs no display, plays in an env of its own, and leaves training as it would have been. A notebook
    shows the latest film, which is also `latest_path`.

    Args:
        dirpath: the folder. None is `videos` in the Trainer's log folder.
        gap: the epochs between two films.
        episodes: how many a film shows. They are the first of `Evaluation`'s.
        max_frames: the most pictures in a film, one for each env step.
        env: the env to play in. None is the training env.
        env_kwargs: its arguments. Without `env`, they are laid over the training env's.
        wrappers: None is those of training, also with another `env`. [] is none.
        deterministic: take the most likely action, not a random draw.
        fps: pictures a second. None is the env's own pace.
    """

    films = True

    def __init__(
        self,
        *,
        dirpath: str | Path | None = None,
        gap: Count = 10,
        episodes: Count = 1,
        max_frames: Count = 1000,
        env: EnvLike | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: WrappersLike | None = None,
        deterministic: bool = True,
        fps: float | None = None,
    ) -> None:
        super().__init__(env, env_kwargs, wrappers)
        self.dirpath = dirpath
        self.gap = checks.count("gap", gap)
        self.episodes = checks.count("episodes", episodes)
        self.max_frames = checks.count("max_frames", max_frames)
        self.deterministic = checks.flag("deterministic", deterministic)
        self.fps = checks.optional_positive("fps", fps)
        self.latest_path: Path | None = None

    def setup(self, trainer: Trainer, module: RLModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        # Whatever would go wrong should do so before training, not ten epochs into it.
        mp4.find_ffmpeg()
        self._runner = self._new_runner(trainer, module, 1, draws=True)
        self._own_fps = self._runner.try_camera()
        self._folder = Path(self.dirpath or run_directory(trainer) / "videos").expanduser()
        self._cell = notebook_output.CellOutput()
        self._filmed_step: int | None = None
        if trainer.fast_dev_run:
            self.teardown()
        else:
            make_writable_folder(self._folder)

    def on_train_epoch_end(self, trainer: Trainer, module: RLModule) -> None:
        if (trainer.current_epoch + 1) % self.gap == 0:
            self._film_or_warn(module)

    def on_train_end(self, trainer: Trainer, module: RLModule) -> None:
        self._film_or_warn(module)

    def on_validation_end(self, trainer: Trainer, module: RLModule) -> None:
        self._film(module, Stream.EVALUATION)

    def on_test_end(self, trainer: Trainer, module: RLModule) -> None:
        self._film(module, Stream.TEST)

    def _film_or_warn(self, module: RLModule) -> None:
        """No film is worth a run."""
        try:
            self._film(module, Stream.EVALUATION)
        except Exception as error:
            logger.warning(f"There is no video of env step {module.env_steps:,}: {error!r}")

    def _film(self, module: RLModule, stream: Stream) -> None:
        if self._runner is None or self._filmed_step == module.env_steps:
            return
        self._filmed_step = module.env_steps
        path = self._folder / f"step-{module.env_steps:09d}{'-test' * (stream == Stream.TEST)}.mp4"
        frames = 0

        def count(picture: np.ndarray) -> None:
            nonlocal frames
            frames += 1
            if frames == self.max_frames:
                raise _LongEnoughError

        seeds = episode_seeds(module, stream, self.episodes)
        with mp4.filming(path, self.fps or self._own_fps) as add, contextlib.suppress(_LongEnoughError):
            self._runner.play(module, seeds, self.max_frames, self.deterministic, [add, count])
        self.latest_path = path
        self._cell.show_video(path)
