"""The game's own score, from beneath wrappers that clip, scale or shape rewards, or split lives."""

from collections.abc import Iterator
from typing import Any

from gymnasium import wrappers

_NEUTRAL_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


def layers(env: Any) -> Iterator[Any]:
    """The env's wrappers from the outside in, and then the env itself."""
    while True:
        yield env
        fields = getattr(env, "__dict__", {})
        is_wrapper = any(kind.__name__.endswith("Wrapper") for kind in type(env).__mro__)
        env = fields.get("env") if is_wrapper else fields.get("legacy")
        if env is None:
            return


def declared(env: Any, name: str) -> Any:
    """An attribute by which one of our own wrappers describes itself, or None."""
    ours = (layer for layer in layers(env) if type(layer).__module__.startswith("rl_lightning.envs.suites"))
    return next((getattr(layer, name) for layer in ours if hasattr(layer, name)), None)


class Tap:
    """Listens to `step` and `reset` of the innermost env.

    It replaces the two methods on the instance. Slipping a wrapper in would hide the env's attributes from
    the wrapper above it.
    """

    def __init__(self, env: Any) -> None:
        self._step, self._reset = env.step, env.reset
        env.step, env.reset = self.step, self.reset
        self._is_inside = False  # An env may call its own methods, as self-play does.
        self.reward: Any = None
        """The last reward."""
        self.score: float | None = None
        """The sum of rewards since the last reset. None if there were none, or if they are not numbers."""
        self.resets = 0

    @classmethod
    def under(cls, env: Any) -> "Tap | None":
        """A tap, if any wrapper could be changing the rewards."""
        *outer, inner = layers(env)
        is_plain = all(type(layer) in _NEUTRAL_WRAPPERS or "legacy" in vars(layer) for layer in outer)
        return None if is_plain or not hasattr(inner, "__dict__") else cls(inner)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._step(*args, **kwargs)
        result = self._call(self._step, args, kwargs)
        reward = result[1]
        # A wrapper may edit an array in place.
        self.reward = reward.copy() if hasattr(reward, "copy") else reward
        try:
            self.score = (self.score or 0.0) + as_number(reward)
        except (TypeError, ValueError):
            self.score = None
        return result

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._reset(*args, **kwargs)
        self.score = None
        self.resets += 1
        return self._call(self._reset, args, kwargs)

    def _call(self, method: Any, args: Any, kwargs: Any) -> Any:
        self._is_inside = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_inside = False


def as_number(value: Any) -> float:
    """A Python or NumPy number, or an array or tensor of one element."""
    return float(value.item() if getattr(value, "ndim", 0) else value)


def stated_score(info: dict[str, Any]) -> float | None:
    """The score that `RecordEpisodeStatistics`, or the env itself, gives for an episode that has ended."""
    episode = info.get("episode")
    return as_number(episode["r"]) if isinstance(episode, dict) and "r" in episode else None
