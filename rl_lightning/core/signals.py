"""Signal handlers that last for a while."""

import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any


def handle_signals(numbers: Iterable[int], handler: Callable[[int, Any], None], until: ExitStack) -> None:
    """Closing the stack brings the former handlers back. Python lets only the main thread set any."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            until.callback(_restore, number, handler, signal.signal(number, handler))


def _restore(number: int, handler: Any, former: Any) -> None:
    """Lightning puts back what it had found before our teardown, and its own handler must not return then."""
    if signal.getsignal(number) is handler:
        signal.signal(number, former or signal.SIG_DFL)
