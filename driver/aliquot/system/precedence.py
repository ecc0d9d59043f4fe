"""Lets background work give way to what a pod is waiting for. Python's threads have no priorities."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_SWITCH_SECONDS = 0.0005


def switch_threads_often() -> None:
    """By default a busy thread keeps the interpreter for 5 ms after each wait of a call that is in flight."""
    sys.setswitchinterval(_SWITCH_SECONDS)


class Precedence:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls = 0
        self._last_end = float("-inf")

    @contextlib.contextmanager
    def urgent(self) -> Iterator[None]:
        with self._changed:
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._last_end = time.monotonic()
                self._changed.notify_all()

    def busy(self, within: float = 0) -> bool:
        """Whether urgent work is under way, or was in the last `within` seconds."""
        return self._calls > 0 or time.monotonic() < self._last_end + within

    def give_way(self, deadline: float) -> None:
        """Waits for urgent work to end, but not past this reading of the monotonic clock."""
        time.sleep(0)  # A call that has just arrived needs the interpreter to make itself known.
        with self._changed:
            waited = self._calls > 0
            self._changed.wait_for(lambda: not self._calls, deadline - time.monotonic())
        if waited and time.monotonic() < deadline:
            time.sleep(0.001)  # It has yet to send its answer.
