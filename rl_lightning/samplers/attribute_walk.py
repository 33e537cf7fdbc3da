"""What an attribute of a policy holds, and guards that tell when any of it changes."""

import copyreg
import enum
import gc
import math
from collections.abc import Container
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_lightning.compiler import purity
from rl_lightning.compiler.guards import Guards
from rl_lightning.compiler.reachable_state import Walk, attributes_of
from rl_lightning.core.spaces import Layout

_MOST_IN_A_SETTING = 1000  # Objects or numbers. More is a log or a table.


class AttributeWalk(Walk):
    """All that a deep copy would take along, and the settings in closures and in objects that lend a method.

    Args:
        known: the ids of the policy's layers and weights, at which it stops.
    """

    def __init__(self, known: Container[int]) -> None:
        super().__init__()
        self._known = known
        self._lenders: list[Any] = []
        self.tensors: list[Tensor] = []

    def copies(self, device: torch.device) -> dict[int, Any]:
        """A memo for `deepcopy`. What only lends a method, as a callback does, stands for itself."""
        outsiders = {id(each): each for each in self._lenders if id(each) not in self._seen}
        return outsiders | {id(each): copy_for_acting(each, device) for each in self.tensors}

    def _visit(self, value: Any, topic: Any, guards: Guards) -> None:
        if id(value) in self._known or isinstance(value, type | ModuleType | enum.Enum | Space | Layout):
            return
        if isinstance(value, Tensor):
            self.tensors.append(value)
            guards.measure(_numbers, value, topic)
        elif isinstance(value, MethodType):
            if id(lender := value.__self__) not in self._known and not isinstance(lender, type):
                self._lenders.append(lender)
                for name in [*(attributes_of(lender) or ()), *_slots_of(lender)]:
                    self._follow_setting(lender, name, topic, guards)
        elif isinstance(value, FunctionType):
            for cell in filter(gc.get_referents, value.__closure__ or ()):
                self._follow_setting(cell, "cell_contents", topic, guards)
        else:
            self._follow_contents(value, topic, guards)
            if (attributes := attributes_of(value)) is not None:
                self._follow_contents(attributes, topic, guards)
            for name in _slots_of(value):
                self.follow(guards.field(value, name, topic), topic, guards)

    def _follow_setting(self, holder: Any, name: str, topic: Any, guards: Guards) -> None:
        if is_setting(getattr(holder, name, None)):
            self.follow(guards.field(holder, name, topic), topic, guards)


def is_setting(value: Any) -> bool:
    """Whether it is a little plain data."""
    found = [value]
    for each in found:
        kind = type(each)
        if isinstance(each, (*purity.CONSTANTS, enum.Enum)):
            continue
        if isinstance(each, Tensor | np.ndarray):
            found += [None] * min(math.prod(each.shape), _MOST_IN_A_SETTING)
        elif isinstance(each, (dict, *purity.COLLECTIONS)):
            found += each.values() if isinstance(each, dict) else each
        elif callable(each) or hasattr(kind, "__get__") or kind is ModuleType or purity.hides_state(kind):
            return False
        else:
            found += (attributes_of(each) or {}).values()
            found += [getattr(each, name, None) for name in _slots_of(each)]
        if len(found) > _MOST_IN_A_SETTING:
            return False
    return True


def copy_for_acting(tensor: Tensor, device: torch.device) -> Tensor:
    """A deep copy would refuse one that has a graph, and would stay on the learner's device."""
    own = tensor.detach().to("cpu" if tensor.is_cpu else device, copy=True)
    return nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own


def form_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _numbers(tensor: Tensor) -> tuple[Any, ...]:
    flat = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return *form_of(tensor), flat.view(torch.uint8).numpy().tobytes()


def _slots_of(value: Any) -> list[str]:
    return copyreg._slotnames(type(value))  # type: ignore[attr-defined]
