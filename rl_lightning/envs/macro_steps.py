"""An env whose actions are subgoals, which a planner turns into the actions of another."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium

Planner = Callable[[gymnasium.Env, Any, Any], Iterable[Any]]


class MacroSteps(gymnasium.Wrapper):
    """A step carries out a whole plan, or as much as the episode lasts, and pays the sum of its rewards.

    Its `info` is the last primitive step's, with the `duration`, the sum of any `cost`, and no `action_mask`.
    Give the module `addons=[DurationDiscount()]`.

    Args:
        planner: given the inner env, the observation and a subgoal, it gives at least one primitive action.
            A generator is resumed after each, and so can plan as it goes.
        subgoal_space: the new action space.
    """

    def __init__(self, env: gymnasium.Env, planner: Planner, subgoal_space: gymnasium.Space) -> None:
        super().__init__(env)
        if not (callable(planner) and isinstance(subgoal_space, gymnasium.Space)):
            raise TypeError("MacroSteps takes an env, a function (env, observation, subgoal), and a space.")
        self.action_space = subgoal_space
        self.metadata = {**env.metadata, "macro_steps": True}
        self._planner = planner

    def reset(self, **settings: Any) -> tuple[Any, dict[str, Any]]:
        self._observation, info = self.env.reset(**settings)
        return self._observation, _unmasked(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total, costs, duration = 0.0, [], 0
        for primitive in self._planner(self.env, self._observation, action):
            self._observation, reward, terminated, truncated, info = self.env.step(primitive)
            total, duration = total + float(reward), duration + 1
            costs += [info["cost"]] if "cost" in info else []
            if terminated or truncated:
                break
        if not duration:
            raise ValueError(
                f"The planner gave no action for the subgoal {action!r}, so time would stand still. Have it "
                "give one that does nothing."
            )
        info = _unmasked(info) | {"duration": duration} | ({"cost": sum(costs)} if costs else {})
        return self._observation, total, terminated, truncated, info


def _unmasked(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key != "action_mask"}
