"""Turn the signals that would end a process into a request to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# Ctrl-C, and what queues send before a time limit or a preemption. Windows has only the first two.
_NAMES = "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# One request may arrive twice, as when both a launcher and its whole process group are signalled.
_SECONDS_OF_AN_ECHO = 1.0


@contextlib.contextmanager
def stopping_on_signals(*, as_a_command: bool) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal has come. A second one takes effect at once.

    A command takes over all these signals, and ends in its own way. In a user's program, those
    with a handler of the user's are left alone, and the first takes effect as the scope ends.
    """
    usual = signal.SIG_DFL, signal.default_int_handler
    earlier = {
        number: signal.getsignal(number)
        for number in _NUMBERS
        if threading.current_thread() is threading.main_thread()
        and (as_a_command or signal.getsignal(number) in usual)
    }
    first, when = None, 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first, when
        if first is None:
            first, when = number, time.monotonic()
        elif time.monotonic() > when + _SECONDS_OF_AN_ECHO:
            signal.signal(number, signal.SIG_DFL if as_a_command else earlier[number])
            signal.raise_signal(number)

    for number in earlier:
        signal.signal(number, handle)
    try:
        yield lambda: first is not None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if first is not None and not as_a_command:
        signal.raise_signal(first)
