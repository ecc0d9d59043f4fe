"""Lets background work give way to what a pod is waiting for. Python's threads have no priorities."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

Pause = Callable[[], None]
"""Called between the steps of some work, so that more urgent work can pass."""

_SWITCH_SECONDS = 0.0005
_ARRIVAL_SECONDS = 0.002
_ANSWER_SECONDS = 0.002


def switch_threads_often() -> None:
    """By default a busy thread keeps the interpreter for 5 ms after each wait of a call that is in flight."""
    sys.setswitchinterval(_SWITCH_SECONDS)


class Precedence:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls = 0
        self._last_end = self._expected_until = float("-inf")

    def expect(self) -> None:
        """Urgent work is about to begin on another thread. It may never, so this lapses by itself."""
        self._expected_until = time.monotonic() + _ARRIVAL_SECONDS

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
        """Whether urgent work is expected or under way, or was in the last `within` seconds."""
        return self._calls > 0 or time.monotonic() < max(self._expected_until, self._last_end + within)

    def give_way(self, deadline: float) -> None:
        """Waits for urgent work to end, but not past this reading of the monotonic clock."""
        time.sleep(0)  # A call that has just arrived needs the interpreter to make itself known.
        if (left := min(self._expected_until, deadline) - time.monotonic()) > 0:
            time.sleep(left)
        with self._changed:
            waited = self._calls > 0
            self._changed.wait_for(lambda: not self._calls, deadline - time.monotonic())
        if waited and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _ANSWER_SECONDS))  # It has yet to send its answer.


def pause_for(urgent: Sequence[Precedence], seconds: float) -> Pause:
    """Gives way to any of these that is busy, for `seconds` over all its calls. Cheap while none is."""

    def pause() -> None:
        nonlocal seconds
        for work in urgent:
            if seconds > 0 and work.busy():
                deadline = time.monotonic() + seconds
                work.give_way(deadline)
                seconds = deadline - time.monotonic()

    return pause


def no_pause() -> None:
    pass
