"""Keeps a copy for acting like the learner's policy, in all that is not the value of a weight.

Only what has changed is copied, so that the copy keeps any state of its own, such as a generator's.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rl_lightning.compiler.guards import DirtyFlag, Guards
from rl_lightning.compiler.reachable_state import REGISTRIES
from rl_lightning.core.policy import Policy
from rl_lightning.samplers.attribute_walk import AttributeWalk, copy_for_acting, form_of, is_setting
from rl_lightning.samplers.policy_changes import Change, GlobalChange, globals_of
from rl_lightning.samplers.weights import PolicyParts, acting_copy

Topic = tuple[Any, str]
"""The index of a layer or the owner of a global, and a name."""


class PolicySync:
    """
    Args:
        device: where the copy acts.
        is_remote: the copy stands for others, in processes that do not share this one's globals.
    """

    def __init__(self, policy: Policy, device: torch.device, is_remote: bool = False) -> None:
        self._device, self._is_remote = device, is_remote
        self._dirty = DirtyFlag()
        self.copy = PolicyParts(acting_copy(policy), device)
        self._watch(policy)
        self.weights: list[Tensor] = []
        """The learner's, as of the last `take_changes`."""
        self.counterparts: dict[int, Any] = dict(zip(map(id, self._parts), self.copy.all(), strict=True))
        """The copies of the learner's layers and weights, by their ids."""

    def all_globals(self) -> list[GlobalChange]:
        return self._describe_globals(self._globals)

    def take_changes(self, policy: Policy) -> list[Change | GlobalChange]:
        """Those since the last call. They must be applied to `copy` before the next."""
        if not self._dirty.test_and_clear() and policy is self._original.policy:
            return []
        changes = self._find_changes(policy)
        self.weights = [weight.detach() for weight in self._original.weights()]
        return changes

    def _find_changes(self, policy: Policy) -> list[Change | GlobalChange]:
        is_same = policy is self._original.policy
        topics = {topic for topic, guards in self._restless.items() if not guards.hold()}
        is_steady = is_same and self._steady.hold()
        if is_steady and not topics:
            return []
        layers = [policy, *self._original.modules[1:]]
        if not is_steady:
            topics.update(topic for topic in self._steady.broken() if topic[1] != "__dict__")
            for index, layer in enumerate(layers):
                topics.update((index, name) for name in vars(layer).keys() ^ self._names[index])
        if not is_same:
            topics.update((0, name) for name in (*vars(policy), "__class__") if name != "training")
        if any(name in (*REGISTRIES, "__class__") for _, name in topics):
            changes = self._describe(topics | self._with_loose_weights, layers)
            self._watch(policy)
            return [*changes, *self.all_globals()]
        changes = self._describe(topics, layers)
        if is_steady:
            self._restless |= {topic: self._guard(topic, Guards()) for topic in topics}
        else:
            self._watch(policy, topics.union(self._restless))
        return [*changes, *self._describe_globals(topics)]

    def _describe(self, topics: set[Topic], layers: list[nn.Module]) -> list[Change]:
        changes, contents = [], AttributeWalk({id(layers[0]), *self._known})
        for index, name in sorted(topic for topic in topics if isinstance(topic[0], int)):
            found = {**vars(layers[index]), "__class__": type(layers[index])}
            changes.append(Change(index, name, [found[name]] if name in found else []))
            contents.follow(found.get(name), None, Guards())
        contents.finish()
        copies = contents.copies(self._device)
        for part, own in zip([layers[0], *self._parts[1:]], self.copy.all(), strict=True):
            if isinstance(part, Tensor) and form_of(part) != form_of(own):
                own = copy_for_acting(part, self._device)
            copies[id(part)] = own
        for change in changes:
            try:
                change.values[:] = [copy.deepcopy(value, copies) for value in change.values]
            except Exception as error:
                name = f"{type(layers[change.layer]).__name__}.{change.name}"
                raise TypeError(
                    f"The new value of `{name}` cannot be copied for the actors ({error}). Keep open files, "
                    "locks and generators outside the policy."
                ) from error
        parts = PolicyParts(layers[0]).all()  # type: ignore[arg-type]
        self.counterparts = {id(part): copies[id(part)] for part in parts if id(part) in copies}
        return changes

    def _describe_globals(self, topics: Iterable[Topic]) -> list[GlobalChange]:
        found = {topic: _read(self._globals[topic], topic[1]) for topic in topics if topic in self._globals}
        return [GlobalChange(*topic, value) for topic, value in found.items() if is_setting(value)]

    def _watch(self, policy: Policy, restless: Iterable[Topic] = ()) -> None:
        """What has changed before is `restless`, and gets guards of its own, which are quickly made again."""
        self._original = PolicyParts(policy)
        layers, self._parts = self._original.modules, self._original.all()
        self._known = set(map(id, self._parts))
        self._names = [set(vars(layer)) for layer in layers]
        self._with_loose_weights: set[Topic] = set()  # A layer in a plain list may be registered later.
        named = globals_of(self._original) if self._is_remote else ()
        self._globals = {(owner, name): holder for owner, holder, name in named}
        topics: list[Topic] = [*self._globals]
        self._steady = Guards()
        for index, layer in enumerate(layers):
            self._steady.measure(type, layer, (index, "__class__"))
            self._steady.keys(vars(layer), (index, "__dict__"))
            topics += [(index, name) for name in vars(layer) if name != "training"]
            for name in ("_parameters", "_buffers"):
                for weight in filter(torch.is_tensor, vars(layer)[name].values()):
                    self._steady.measure(form_of, weight, (index, name))
        self._restless = {topic: Guards() for topic in set(restless).intersection(topics)}
        for topic in topics:
            self._guard(topic, self._restless.get(topic, self._steady))

    def _guard(self, topic: Topic, guards: Guards) -> Guards:
        owner, name = topic
        holder = vars(self._original.modules[owner]) if isinstance(owner, int) else self._globals[topic]
        if isinstance(owner, int) or is_setting(_read(holder, name)):
            contents = AttributeWalk(self._known)  # Its own, since an object that two share changes in both.
            note: Any = guards.field if isinstance(holder, type) else guards.item
            contents.follow(note(holder, name, topic), topic, guards)
            contents.finish()
            if any(isinstance(tensor, nn.Parameter) for tensor in contents.tensors):
                self._with_loose_weights.add(topic)
        return guards


def _read(holder: Any, name: str) -> Any:
    return vars(holder).get(name) if isinstance(holder, type) else holder.get(name)
