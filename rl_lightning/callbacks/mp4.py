"""Streams pictures to ffmpeg, so that a long video needs no memory."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rl_lightning.core.extras import require
from rl_lightning.core.files import replacing

# H.264 in the form that browsers play, which needs even sides.
_ENCODING = (
    "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -threads 1"
)


def find_ffmpeg() -> str:
    return require("imageio_ffmpeg", "video", "Writing a video").get_ffmpeg_exe()


@contextlib.contextmanager
def filming(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that takes each picture. The file appears, whole, when the block ends."""
    with replacing(path) as partial, tempfile.TemporaryFile() as errors:
        partial.touch()  # A folder that cannot be written fails now.
        encoder = _Encoder(partial, fps, errors)
        try:
            yield encoder.add
            encoder.finish()
        finally:
            encoder.abandon()


class _Encoder:
    def __init__(self, path: Path, fps: float, errors: IO[bytes]) -> None:
        self._program = find_ffmpeg()
        self._path = path
        self._fps = fps
        self._errors = errors
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, picture: np.ndarray) -> None:
        if self._process is None:
            self._process, self._shape = self._start(*picture.shape[:2]), picture.shape
        if picture.shape != self._shape:
            raise ValueError(f"The env's pictures changed from shape {self._shape} to {picture.shape}.")
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(picture.tobytes())
        except BrokenPipeError:
            self.finish()

    def finish(self) -> None:
        assert self._process is not None
        self._process.communicate()
        if self._process.returncode:
            self._errors.seek(0)
            raise OSError(f"ffmpeg could not write the video: {self._errors.read().decode(errors='replace')}")

    def abandon(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
        source = f"-y -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps:f} -i pipe:0"
        target = ["-movflags", "+faststart", "-f", "mp4", f"file:{self._path.absolute()}"]
        command = [self._program, *source.split(), *_ENCODING.split(), *target]
        # In a session of its own, it outlives a signal to the run's group, which then stops in good order.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._errors, start_new_session=True)
