"""The DeepMind Control Suite, from its state or from pixels."""

import ctypes.util
import glob
import os
import sys
from typing import Any

import gymnasium
import numpy as np

from rl_lightning.core import checks


def choose_renderer() -> None:
    """With no display, dm_control's own search fails. It must be told before it is imported."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        has_gpu = glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dri/render*")
        if has_gpu and ctypes.util.find_library("EGL"):
            os.environ["MUJOCO_GL"] = "egl"
        elif ctypes.util.find_library("OSMesa"):
            os.environ["MUJOCO_GL"] = "osmesa"


def make_dm_control(
    name: str,
    *,
    pixels: bool = False,
    image_size: int = 84,
    frames: int = 3,
    action_repeat: int = 1,
    **kwargs: Any,
) -> gymnasium.Env:
    """
    Args:
        pixels: observe the last `frames` RGB pictures, `image_size` wide and high, in place of the state.
        action_repeat: the simulator's steps per action. Their rewards are summed.
    """
    action_repeat = checks.count("action_repeat", action_repeat)
    size, frames = checks.count("image_size", image_size), checks.count("frames", frames)
    env = gymnasium.make(name, **{"disable_env_checker": True, **kwargs})
    seconds = env.unwrapped._env.control_timestep() * action_repeat  # type: ignore[attr-defined]
    env.unwrapped.metadata = {**env.metadata, "render_fps": 1 / seconds}  # Shimmy's is in milliseconds.
    if action_repeat > 1:
        env = RepeatAction(env, action_repeat)
    if checks.flag("pixels", pixels):
        camera = 2 if "quadruped" in name else 0  # Its first camera is too far off to see the legs.
        env = gymnasium.wrappers.FrameStackObservation(Pictures(env, size, camera), frames)
    return env


class RepeatAction(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, times: int) -> None:
        super().__init__(env)
        self.frames_per_step = times

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.frames_per_step):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class Pictures(gymnasium.ObservationWrapper):
    """Without shadows, reflections and multisampling, which take most of a software renderer's time."""

    def __init__(self, env: gymnasium.Env, size: int, camera: int) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self._size = size
        self._camera = camera
        try:
            self.observation(None)
        except Exception as error:
            env.close()
            raise RuntimeError(
                f"dm_control cannot draw here ({error}). With no display, install OSMesa (on Debian, "
                "libosmesa6), or EGL for a GPU, or set MUJOCO_GL."
            ) from error

    def observation(self, observation: Any) -> np.ndarray:
        physics = self.env.unwrapped.physics  # type: ignore[attr-defined]
        physics.model.vis.quality.offsamples = 0
        plain = {"shadow": False, "reflection": False}
        return physics.render(self._size, self._size, self._camera, render_flag_overrides=plain)
