"""Acting on raw observations from outside a run, in Stable-Baselines3's `predict` protocol."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.core.actions import ActionDecoder, blank_actions, box_scale, encode_actions
from rl_lightning.core.policy import Policy, State, Step, acting_mode
from rl_lightning.core.seeding import fresh_seed
from rl_lightning.core.specs import Spec, mask_in_observation

PredictState = tuple[np.ndarray, ...]
"""The previous action's leaves and then the policy's state, each with one row per env."""


class Query:
    """The arguments of `predict` and its like, checked and turned into a policy's step."""

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        needs_mask: bool,
        observation: Any,
        state: PredictState | None,
        episode_start: Any,
        reward: Any,
        action_mask: Any,
    ) -> None:
        self._policy, self._spec = policy, spec
        observations, self._is_batch = read_observation(spec, observation)
        count = len(observations[0])
        self._memory = policy.initial_state(count)
        previous_action = self._tensors(blank_actions(spec.actions, count))
        first = np.ones(count, bool)
        if state is not None and self._memory:
            expected = [tuple(part.shape) for part in (*previous_action, *self._memory.values())]
            if [np.shape(part) for part in state] != expected:
                raise ValueError(
                    f"state does not fit {count} observations. Pass what `predict` last returned."
                )
            split = len(previous_action)
            previous_action = self._tensors(state[:split])
            self._memory = dict(zip(self._memory, self._tensors(state[split:]), strict=True))
            first = _per_env("episode_start", False if episode_start is None else episode_start, count, bool)
        is_continued = state is not None and (policy.outlives_episodes or not first.all())
        if reward is None and policy.reads_reward and is_continued:
            raise ValueError(
                "This policy reads the last reward, so pass reward=. For one that does without, train with "
                "reads_reward=False, or for R2D1 with reads_past=False."
            )
        rewards = _per_env("reward", 0 if reward is None else reward, count, np.float32)
        rewards = rewards * (policy.outlives_episodes | ~first)
        if action_mask is None and spec.whole is not spec:
            action_mask = _privileged_mask(spec.whole, observation)
        masks = _read_masks(spec, action_mask, observations, self._is_batch, needs_mask)
        no_noise, places = np.zeros((count, 0), np.float32), np.zeros(count, np.float32)
        self._step = Step(
            spec.observations.nest(self._tensors(observations)),
            spec.actions.nest(previous_action),
            *self._tensors([rewards, first, masks, no_noise, places]),
        )

    def act(self, deterministic: bool) -> tuple[Any, PredictState | None]:
        step = self._step
        if not deterministic:
            noise = self._policy.draw_noise(np.random.default_rng(fresh_seed()), len(step.first))
            step = step._replace(noise=self._tensors([noise.astype(np.float32)])[0])
        with acting_mode(self._policy):
            action, memory, _ = self._policy.act(step, self._memory, explore=not deterministic)
        leaves = [leaf.cpu().numpy() for leaf in self._spec.actions.unnest(action)]
        next_state = (*leaves, *(part.cpu().numpy() for part in memory.values())) if memory else None
        decoder = ActionDecoder(self._spec.actions)
        if self._is_batch:
            return decoder.batch(leaves), next_state
        single = decoder.each(leaves)[0]
        return np.int64(single) if isinstance(single, int) else single, next_state

    def answer(self, function: Callable[[Step, State], Tensor], networks: torch.nn.Module) -> np.ndarray:
        """What `function` makes of the step, with a leading dimension only if the observation had one."""
        with acting_mode(networks):
            rows = function(self._step, self._memory).float().cpu().numpy()
        return rows if self._is_batch else rows[0]

    def probabilities(self, action: Any) -> np.ndarray:
        layout = self._spec.actions
        boxes = [leaf for leaf in layout.leaves if leaf.is_box]

        def of_choices(step: Step, state: State) -> Tensor:
            distribution = self._policy.action_distribution(step, state)
            if boxes:
                raise ValueError(
                    f"The {boxes[0].label} is {boxes[0].space}, which has no list of choices. Pass action= "
                    "for the density of one."
                )
            return torch.cat(distribution.choice_probabilities(), -1)

        def of_action(step: Step, state: State) -> Tensor:
            leaves = encode_actions(layout, action, self._is_batch)
            if len(leaves[0]) != len(step.first):
                raise ValueError(f"action must hold one for each of {len(step.first)} observations.")
            log_prob = self._policy.action_distribution(step, state).log_prob(
                layout.nest(self._tensors(leaves))
            )
            radii = (box_scale(leaf).radius for leaf in boxes)
            return (log_prob - sum(float(np.log(each[each > 0]).sum()) for each in radii)).exp()

        return self.answer(of_choices if action is None else of_action, self._policy)

    def _tensors(self, arrays: Iterable[Any]) -> list[Tensor]:
        return [torch.tensor(array, device=self._policy.is_warming_up.device) for array in arrays]


def read_observation(spec: Spec, observation: Any) -> tuple[list[np.ndarray], bool]:
    """Each leaf with a leading batch dimension, and whether the caller gave one."""
    arrays, leadings = [], set()
    for leaf in spec.observations.leaves:
        try:
            value = leaf.pick(observation)
            array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
            is_finite = np.isfinite(array).all()
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"{leaf.label} cannot be read as {leaf.space}. After `reset`, pass the observation "
                "alone, without the info."
            ) from error
        extra = array.ndim - len(leaf.shape)
        if extra not in (0, 1) or array.shape[extra:] != leaf.shape:
            raise ValueError(f"{leaf.label} has shape {array.shape}, not {leaf.shape} or a batch of that.")
        if not is_finite:
            raise ValueError(f"{leaf.label} holds a NaN or an infinity.")
        if not leaf.is_box and leaf.out_of_range(array).any():
            raise ValueError(f"{leaf.label} is {array.tolist()}, which is outside {leaf.space}.")
        leadings.add(array.shape[:extra])
        arrays.append(array.astype(leaf.observation_dtype).reshape(-1, *leaf.shape))
    if len(leadings) > 1:
        raise ValueError(f"The parts of the observation have different batch sizes: {sorted(leadings)}.")
    return arrays, leadings != {()}


def _per_env(name: str, value: Any, count: int, dtype: type) -> np.ndarray:
    values: np.ndarray = np.asarray(value, dtype).reshape(-1)
    if len(values) not in (1, count):
        raise ValueError(f"{name} has {len(values)} entries, but there are {count} observations.")
    return np.broadcast_to(values, count)


def _privileged_mask(spec: Spec, observation: Any) -> np.ndarray | None:
    """A mask that no encoder of the policy reads still forbids actions, as it does in training."""
    place = mask_in_observation(spec)
    if place is None or "action_mask" not in spec.privileged or "action_mask" not in observation:
        return None
    only_mask = Spec(spaces.Dict(action_mask=spec.observations.leaves[place].space), spec.action_space)
    (masks,), is_batch = read_observation(only_mask, observation)
    return masks.reshape(len(masks), -1) if is_batch else masks.reshape(-1)


def _read_masks(
    spec: Spec, action_mask: Any, observations: list[np.ndarray], is_batch: bool, is_needed: bool
) -> np.ndarray:
    count = len(observations[0])
    if action_mask is None and (index := mask_in_observation(spec)) is not None:
        action_mask, is_batch = observations[index].reshape(count, -1), True
    if action_mask is None and is_needed:
        raise ValueError(
            "This policy was trained with action masks, so it has not learned to avoid forbidden actions. "
            "Pass the env's mask as action_mask=, or action_mask=True to allow every action."
        )
    if action_mask is None or action_mask is True or not spec.masks.size:
        return np.ones((count, spec.masks.size), bool)
    masks = action_mask if is_batch else [action_mask]
    if len(masks) != count:
        raise ValueError(
            f"action_mask must hold one mask for each of {count} observations, not {len(masks)}."
        )
    return np.stack([spec.masks(mask) for mask in masks])
