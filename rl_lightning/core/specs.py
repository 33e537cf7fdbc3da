"""What a module must know of an env to build its networks, and how a checkpoint stores it."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_lightning.core.masks import MaskReader
from rl_lightning.core.spaces import Layout


class Spec:
    """The observation and action spaces of one env.

    Args:
        privileged: the top-level keys of a Dict observation that critics read and no policy does.
    """

    def __init__(self, observation_space: Space, action_space: Space, privileged: Iterable[Any] = ()) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations = Layout(observation_space, "observation")
        self.actions = Layout(action_space, "action")
        self.masks = MaskReader(self.actions)
        self.privileged = _find_privileged(observation_space, privileged)
        self._whole: Spec | None = None

    def __repr__(self) -> str:
        return f"observations {self.observation_space} and actions {self.action_space}"

    def fits(self, other: "Spec") -> bool:
        """Whether a module built for one serves the other. Its actions are shares of their bounds.

        What is privileged plays no part, since a module keeps what it was built with.
        """
        return (
            self.observations.fits(other.observations)
            and self.actions.fits(other.actions)
            and all(map(_has_same_bounds, self.actions.leaves, other.actions.leaves))
        )

    def contrast(self, env: "Spec") -> str:
        """The end of a sentence that refuses an env which does not fit."""
        is_only_bounds = self.observations.fits(env.observations) and self.actions.fits(env.actions)
        mend = " Wrap the env in gymnasium.wrappers.RescaleAction, to the first bounds." * is_only_bounds
        return f"{self}, but the env has {env}.{mend}"

    @functools.cached_property
    def _public(self) -> "Spec":
        public = Spec(self._part(is_privileged=False), self.action_space)
        public._whole = self
        return public

    @property
    def public(self) -> "Spec":
        """What a policy may see. Its layout reads whole observations too, and skips their privileged keys."""
        return self._public if self.privileged else self

    @property
    def whole(self) -> "Spec":
        """The one whose `public` this is, or else itself."""
        return self._whole or self

    @property
    def privileged_layout(self) -> Layout | None:
        """Of the leaves that only critics read, if the whole has any."""
        return Layout(self.whole._part(is_privileged=True), "observation") if self.whole.privileged else None

    def _part(self, is_privileged: bool) -> spaces.Dict:
        assert isinstance(self.observation_space, spaces.Dict)
        parts = self.observation_space.spaces.items()
        return spaces.Dict([(key, part) for key, part in parts if (key in self.privileged) == is_privileged])

    @property
    def observation_bytes(self) -> int:
        return sum(leaf.size * leaf.observation_dtype.itemsize for leaf in self.observations.leaves)

    def to_plain(self) -> dict[str, Any]:
        """Builtin types only, which `torch.load(weights_only=True)` accepts."""
        plain = {"observation": _describe(self.observation_space), "action": _describe(self.action_space)}
        return {**plain, "privileged": list(map(_plain_key, self.privileged))} if self.privileged else plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Spec":
        return cls(_restore(plain["observation"]), _restore(plain["action"]), plain.get("privileged", ()))


def mask_in_observation(spec: Spec) -> int | None:
    """The place among the observation's leaves of an `action_mask` with an entry per choice."""
    for place, leaf in enumerate(spec.observations.leaves):
        if leaf.path == ("action_mask",) and leaf.size == spec.masks.size:
            return place
    return None


def _find_privileged(space: Space, keys: Iterable[Any]) -> tuple[Any, ...]:
    """The space's own keys, in its order. They match as strings, which is how a batch holds them."""
    names = [str(key) for key in keys]
    if not names:
        return ()
    if not isinstance(space, spaces.Dict):
        raise ValueError(
            f"The privileged observations {names} must be keys of a Dict, but the observation space is "
            f"{space}. Have the env give a Dict, or pass privileged_observations=[]."
        )
    known = [str(key) for key in space.spaces]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"The observation has no key {unknown[0]!r}. Choose privileged_observations from its top-level "
            f"keys, {known}."
        )
    if set(names) == set(known):
        raise ValueError(
            f"All the observation's keys, {known}, are privileged, so the policy would see nothing. Leave "
            "its own out of privileged_observations."
        )
    return tuple(key for key in space.spaces if str(key) in names)


def _plain_key(key: Any) -> int | str:
    return key if type(key) is int else str(key)


def _has_same_bounds(one: Any, other: Any) -> bool:
    return not one.is_box or (
        (one.dtype.kind == "f") == (other.dtype.kind == "f")
        and np.allclose(one.space.low, other.space.low, rtol=1e-6, atol=0)  # As float32 is to float64.
        and np.allclose(one.space.high, other.space.high, rtol=1e-6, atol=0)
    )


def _describe(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        keys = list(map(_plain_key, space.spaces))
        return {"kind": "Dict", "keys": keys, "parts": [_describe(part) for part in space.spaces.values()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [_describe(part) for part in space.spaces]}
    common = {"shape": [int(size) for size in space.shape or ()], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": _compact(space.low), "high": _compact(space.high), **common}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **common}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist(), **common}
    return {"kind": "MultiBinary", **common}


def _compact(bound: np.ndarray) -> Any:
    """One number where all are equal, as an image's bounds are."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _restore(plain: dict[str, Any]) -> Space:
    kind = plain["kind"]
    if kind in ("Dict", "Tuple"):
        parts = [_restore(part) for part in plain["parts"]]
        if kind == "Tuple":
            return spaces.Tuple(parts)
        return spaces.Dict(list(zip(plain["keys"], parts, strict=True)))  # Pairs keep their order.
    shape, dtype = tuple(plain["shape"]), np.dtype(plain["dtype"]).type
    if kind == "Box":
        low, high = (np.full(shape, plain[bound], dtype) for bound in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        # Early Gymnasium 1.x has no dtype argument here.
        options: dict[str, Any] = {} if dtype is np.int64 else {"dtype": dtype}
        return spaces.Discrete(plain["n"], start=plain["start"], **options)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(plain["n"], dtype, start=plain["start"])
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
