"""Short films of small frames, in a format that needs no ffmpeg."""

from pathlib import Path

import numpy as np

from rl_lightning.core.files import replacing

_LEAST_HEIGHT = 128
_MILLISECONDS_A_FRAME = 250


def write_gif(path: Path, frames: np.ndarray) -> None:
    """`frames` are `[T, height, width, 3]` bytes. Small ones are enlarged, without blurring."""
    from PIL import Image

    zoom = -(-_LEAST_HEIGHT // frames.shape[1])
    first, *rest = (Image.fromarray(frame) for frame in frames.repeat(zoom, 1).repeat(zoom, 2))
    with replacing(path) as partial:
        first.save(partial, "GIF", save_all=True, append_images=rest, duration=_MILLISECONDS_A_FRAME, loop=0)
