"""Pictures of an env."""

import contextlib
import math
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from rl_lightning.core.extras import install_command
from rl_lightning.envs.unwrapping import AnyEnv

_DEFAULT_FPS = 30
_SHORTEST_SIDE = 200


class Camera:
    def __init__(self, env: AnyEnv) -> None:
        self._env = env
        self._name = type(env.unwrapped).__name__
        self.fps = float(env.metadata.get("render_fps") or _DEFAULT_FPS)
        # A factory such as `lambda: gymnasium.make(...)` cannot be asked for a mode. Most envs read it late.
        for each in getattr(env.unwrapped, "envs", [env]):
            with contextlib.suppress(AttributeError):
                each.unwrapped.render_mode = "rgb_array"

    def picture(self) -> np.ndarray:
        """`[height, width, 3]` bytes. A grid world's few pixels are enlarged, or a video would blur them."""
        picture = self._render()
        if isinstance(picture, tuple | list) and picture and np.ndim(picture[0]) == 3:  # One for each env.
            picture = picture[0]
        array = np.asarray(picture)
        array = array[0] if array.ndim == 4 else array[..., None] if array.ndim == 2 else array
        if (
            array.ndim != 3
            or array.shape[2] not in (1, 3, 4)
            or array.dtype.kind not in "buif"
            or not array.size
        ):
            got = f"an array of shape {np.shape(picture)}" if array.ndim else type(picture).__name__
            raise ValueError(
                f"{self._name} draws no pictures: with render_mode='rgb_array', its `render` must return a "
                f"[height, width, 3] array, but gave {got}."
            )
        if array.dtype != np.uint8:
            is_fraction = array.dtype.kind in "bf" and array.max() <= 1
            array = np.clip(array * (255.0 if is_fraction else 1.0), 0, 255).round().astype(np.uint8)
        array = np.broadcast_to(array[..., :3], (*array.shape[:2], 3))
        zoom = math.ceil(_SHORTEST_SIDE / max(array.shape[:2]))
        return np.array(array if zoom == 1 else array.repeat(zoom, 0).repeat(zoom, 1), order="C")

    def _render(self) -> Any:
        try:
            return self._env.render()
        except NotImplementedError:
            return None
        except DependencyNotInstalled as error:
            raise ImportError(
                f"{self._name} cannot draw ({error}). Try: {install_command('video')}"
            ) from error
        except Exception as error:
            if not any(kind.__name__ == "MujocoEnv" for kind in type(self._env.unwrapped).__mro__):
                raise
            raise RuntimeError(
                f"MuJoCo cannot draw here ({error}). With no display, install OSMesa (on Debian, "
                "libosmesa6), or EGL for a GPU, or set MUJOCO_GL."
            ) from error
