"""The one way in which updates and acting are made fast."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rl_lightning.compiler.draws import Draws
from rl_lightning.compiler.graphs import GraphReplay
from rl_lightning.compiler.guards import Guards
from rl_lightning.compiler.lowering import MOST_ELEMENTS, suits_a_team
from rl_lightning.compiler.recording import Recording, record
from rl_lightning.compiler.replay import Replay
from rl_lightning.compiler.toolchain import BuildError
from rl_lightning.core.devices import CPU

# The first call often differs from the rest, by filling a cache or making a lazy layer.
_MOST_RECORDINGS = 4
_LONGEST_AUDIT_GAP = 8192
_MOST_BYTES = 2**30
# Above this many elements per operation, in outputs too large for a kernel, a replay gains nothing.
_DISPATCH_BOUND_SIZE = 30_000
_UNSTEADY = (
    "its operations change between calls, so it depends on Python state or on random numbers from NumPy"
)


class Program:
    """A function of no arguments that works on tensors in place, replayed as native code or a CUDA graph.

    Every call has the effect of exactly one call of the function. The first calls run it eagerly and record
    it. Once two recordings in a row agree, it is built and replayed. Whenever a replay might be wrong, the
    program reports why and runs eagerly from then on.

    Args:
        owner: the module whose attributes, parameters and buffers the function reads.
        on_fallback: called once with the reason, if the program goes back to running eagerly.
        audited: record again now and then, to catch changes in Python state outside `owner`.
        device: where all of the function's tensors are.
    """

    def __init__(
        self,
        function: Callable[[], None],
        owner: nn.Module,
        *,
        compiled: bool,
        on_fallback: Callable[[str], None] | None = None,
        audited: bool = True,
        device: torch.device = CPU,
    ) -> None:
        self._device = device
        self._function = function
        self._owner = owner
        self._on_fallback = on_fallback
        self._calls = 0
        self._next_audit = 64 if audited else 0
        self._outline: list[object] = []
        self._guards = Guards(owner)
        self.replay: Replay | GraphReplay | None = None
        self.is_settled = not compiled
        """Whether the choice between replaying and running eagerly has been made."""

    def __call__(self) -> None:
        self._calls += 1
        if self.replay is not None:
            self._fall_back_if(self._guards.changed_value())
        if self.replay is not None:
            if self._calls == self._next_audit:
                self._audit()
            else:
                self.replay()
        elif self.is_settled:
            self._function()
        else:
            self._record()

    def check_tensors(self) -> None:
        """Call this after foreign code has had the chance to replace parameters or buffers."""
        if self.replay is not None:
            self._fall_back_if(self._guards.moved_tensor())

    def _record(self) -> None:
        self._guards, draws = Guards(self._owner), Draws(self._function, self._owner)
        with self._guards.watching():
            recording = record(self._function, self._device)
        unsteady = self._guards.changed_value() or self._guards.moved_tensor() or draws.noticed()
        if obstacle := recording.obstacle or self._guards.obstacle:
            self._fall_back_if(obstacle)
        elif self._device.type == "cpu" and (drawback := _native_drawback(recording)):
            self._fall_back_if(drawback)
        elif recording.outline == self._outline and not unsteady:
            self._build(recording)
        elif self._calls == _MOST_RECORDINGS:
            self._fall_back_if(unsteady or _UNSTEADY)
        self._outline = recording.outline

    def _build(self, recording: Recording) -> None:
        self.is_settled = True
        try:
            is_cuda = self._device.type == "cuda"
            self.replay = GraphReplay(self._function, self._device) if is_cuda else Replay(recording)
        except BuildError as error:
            self._fall_back_if(str(error))

    def _audit(self) -> None:
        self._next_audit += min(3 * self._calls, _LONGEST_AUDIT_GAP)
        recording = record(self._function, self._device)
        if recording.obstacle or recording.outline != self._outline:
            self._fall_back_if(recording.obstacle or f"{_UNSTEADY}, and recent calls have used the old state")

    def _fall_back_if(self, reason: str | None) -> None:
        if reason is not None:
            self.replay, self.is_settled = None, True
            if self._on_fallback is not None:
                self._on_fallback(reason)


def _results(recording: Recording) -> list[Tensor]:
    return [result for call in recording.calls for result in call.results if result is not None]


def _native_drawback(recording: Recording) -> str | None:
    if sum(result.nbytes for result in _results(recording)) > _MOST_BYTES:
        return "a replay keeps every intermediate result, and these take over a gigabyte"
    elements = sum(result.numel() for result in _results(recording) if result.numel() > MOST_ELEMENTS)
    if elements > _DISPATCH_BOUND_SIZE * len(recording.calls) and not suits_a_team(recording.calls):
        return "its time goes to large operations, which PyTorch already runs well"
    return None
