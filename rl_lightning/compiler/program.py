"""The one way in which updates and acting are made fast."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch

from rl_lightning.compiler.cuda_graphs import GraphProgram
from rl_lightning.compiler.guards import DirtyFlag, disturb
from rl_lightning.compiler.lowering import MOST_ELEMENTS, suits_thread_pool
from rl_lightning.compiler.native import NativeProgram
from rl_lightning.compiler.reachable_state import ReachableState
from rl_lightning.compiler.recording import Recording, record
from rl_lightning.compiler.toolchain import BuildError
from rl_lightning.compiler.tracing import Trace
from rl_lightning.core.devices import CPU

# Above this many elements per operation, in outputs too large for a kernel, compiling gains nothing.
_DISPATCH_BOUND_SIZE = 30_000
# Recording and lowering take about as long as this many compiled calls save. Counts, unlike clocks, repeat.
_CALLS_THAT_REPAY = 48
_CALLS_THAT_REPAY_A_BUILD = 1000
# Recordings that do not repay themselves are let pass up to here. Then ever longer pauses follow.
_PATIENCE = 8
_LONGEST_PAUSE = 4096


_rounds_alike = ContextVar("rounds_alike", default=False)


@contextmanager
def rounding_alike() -> Iterator[None]:
    """For a block, recorded calls give the very bits that compiled ones would.

    A resumed run records its first calls, where an unbroken one would have run them compiled.
    """
    token = _rounds_alike.set(True)
    try:
        yield
    finally:
        _rounds_alike.reset(token)


class CompiledProgram:
    """A function of no arguments that works on tensors in place, compiled to native code or a CUDA graph.

    Every call has the effect of exactly one call of the function. A recorded call that leaves all the Python
    state within its reach as it was, and reads no tensor's value, would do the same operations again. So
    those are rerun for as long as guards find that state unchanged, and otherwise recorded anew.

    Args:
        on_fallback: called with the reason when the program gives up on recording for a while.
        device: where all of the function's tensors are.
    """

    _state: ReachableState

    def __init__(
        self,
        function: Callable[[], None],
        *,
        compiled: bool,
        on_fallback: Callable[[str], None] | None = None,
        device: torch.device = CPU,
    ) -> None:
        self._function = function
        self._compiled = compiled
        self._on_fallback = on_fallback
        self._device = device
        self._trace: Trace | None = None
        self._dirty = DirtyFlag()
        self._sources: set[int] = set()  # Their hashes.
        self._calls_that_repay = _CALLS_THAT_REPAY
        self._reruns = self._setbacks = self._pause = 0
        self.executable: NativeProgram | GraphProgram | None = None
        self.changes: Counter[str] = Counter()
        """How often each piece of Python state has outdated the executable."""

    def __call__(self) -> None:
        if self.is_ready():
            self._reruns += 1
            self.executable()  # type: ignore[misc]
        else:
            self._run_python()

    def repeat(self, times: int) -> None:
        """That many calls in a row. Nothing can change between them, so one check and one launch will do."""
        while times and not self.is_ready():
            self._run_python()
            times -= 1
        if times:
            self._reruns += times
            self.executable.repeat(times)  # type: ignore[union-attr]

    def count_reruns(self, count: int) -> None:
        """For one who runs the executable itself."""
        self._reruns += count

    def is_ready(self) -> bool:
        """Whether the executable stands for the function as things are now."""
        if self.executable is None:
            return False
        state = self._state
        if self._dirty.test_and_clear():
            return (state.structure.hold() and state.values.hold()) or self._renew_guards()
        # An env may have run, and the counters have moved on. Only a user's code reads those.
        return not self._has_users_code or state.values.hold() or self._renew_guards()

    def _run_python(self) -> None:
        if self._compiled and not self._pause:
            self._record()
        else:
            self._pause = max(self._pause - 1, 0)
            self._function()
        disturb()

    def _renew_guards(self) -> bool:
        """A guard also trips on an equal number, or on a new attribute that nothing reads."""
        assert self._trace is not None
        now = ReachableState(self._function, self._trace)
        if now.is_like(self._state):
            self._state = now
            return True
        self.executable, change = None, self._state.first_change()
        self.changes[change] += 1
        if self._reruns >= self._calls_that_repay:
            self._setbacks = 0
        else:
            self._set_back(f"`{change}` keeps changing{_USE_A_BUFFER}")
        return False

    def _record(self) -> None:
        known = self._trace
        before = None if known is None else ReachableState(self._function, known)
        is_redone = _rounds_alike.get() and self._device.type == "cpu"
        draws = torch.get_rng_state() if is_redone else None
        recording = record(self._function, self._device, keeps_originals=is_redone)
        self._trace = trace = recording.trace
        after = ReachableState(self._function, trace)
        if obstacle := recording.obstacle or after.obstacle or self._drawback(recording):
            self._set_back(obstacle, _PATIENCE // 2)  # One more try, as a first call often fills a cache.
        elif known is None or before is None:
            pass
        elif not known.covers(trace):
            self._set_back("it takes another path at each call")
        elif not (after if trace.covers(known) else ReachableState(self._function, known)).is_like(before):
            self._set_back(f"it changes `{before.first_change()}`{_USE_A_BUFFER}", _PATIENCE // 4)
        elif not recording.given <= after.memory:
            self._set_back("it uses a tensor that is held where no guard can see it", _PATIENCE // 2)
        else:
            self._build(recording, after)
        if draws is not None and not obstacle:
            self._redo(recording, draws)

    def _redo(self, recording: Recording, draws: torch.Tensor) -> None:
        """Undo the call that has just been recorded, and make it again with the native kernels' rounding."""
        originals, recording.originals = recording.originals or {}, None
        if any(call.op.namespace != "aten" or call.arguments().get("generator") for call in recording.calls):
            return  # What those do cannot be undone.
        with suppress(BuildError):
            executable = self.executable or NativeProgram(recording)
            for storage, original in originals.values():
                storage.copy_(original)
            torch.set_rng_state(draws)
            executable()

    def _drawback(self, recording: Recording) -> str | None:
        results = (result for call in recording.calls for result in call.results if result is not None)
        elements = sum(result.numel() for result in results if result.numel() > MOST_ELEMENTS)
        is_large = self._device.type == "cpu" and elements > _DISPATCH_BOUND_SIZE * len(recording.calls)
        if is_large and not suits_thread_pool(recording.calls):
            return "its time goes to large operations, which PyTorch already runs well"
        return None

    def _build(self, recording: Recording, state: ReachableState) -> None:
        try:
            self.executable = (
                NativeProgram(recording)
                if self._device.type == "cpu"
                else GraphProgram(recording, self._device)
            )
        except BuildError as error:
            self._set_back(str(error), _PATIENCE)
        if isinstance(self.executable, NativeProgram):
            is_new = hash(self.executable.source) not in self._sources
            self._calls_that_repay = _CALLS_THAT_REPAY_A_BUILD if is_new else _CALLS_THAT_REPAY
            self._sources.add(hash(self.executable.source))
        self._state, self._has_users_code, self._reruns = state, recording.trace.has_users_code, 0

    def _set_back(self, reason: str, weight: int = 1) -> None:
        self._setbacks = min(self._setbacks + weight, 4 * _PATIENCE)
        if self._setbacks >= _PATIENCE:
            self._pause = min(2 * _CALLS_THAT_REPAY << (self._setbacks - _PATIENCE), _LONGEST_PAUSE)
            if self._on_fallback is not None:
                self._on_fallback(reason)


_USE_A_BUFFER = " (a buffer that is updated in place may change freely)"
