"""Lets background work give way to what a pod is waiting for. Python's threads have no priorities."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

Pause = Callable[[], None]
"""Called between the steps of some work, so that more urgent work can pass."""

_SWITCH_SECONDS = 0.0005
_ARRIVAL_SECONDS = 0.002
_ANSWER_SECONDS = 0.002  # A call that has ended has yet to send its answer.
_POLL_SECONDS = 0.002  # To wake a waiter would cost the urgent thread time.
_STRETCH_SECONDS = 0.00025
_BREAKS_SECONDS = 0.01  # In all: where every core is busy, each break lasts another program's turn.


def switch_threads_often() -> None:
    """By default a busy thread keeps the interpreter for 5 ms after each wait of a call that is in flight."""
    sys.setswitchinterval(_SWITCH_SECONDS)


@contextlib.contextmanager
def waking_politely() -> Iterator[None]:
    """Inside, this thread takes no core from another when it wakes. Its share of the CPU is unchanged."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # Linux alone has it, and a sandbox may refuse.
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, *before)
        yield


class Precedence:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._calls = 0
        self._last_end = self._expected_until = float("-inf")

    def expect(self) -> None:
        """Urgent work is about to begin on another thread. It may never, so this lapses by itself."""
        self._expected_until = time.monotonic() + _ARRIVAL_SECONDS

    @contextlib.contextmanager
    def urgent(self) -> Iterator[None]:
        with self._mutex:
            self._calls += 1
        try:
            yield
        finally:
            with self._mutex:
                self._last_end = time.monotonic()
                self._calls -= 1

    def busy(self, within: float = 0) -> bool:
        """Whether urgent work is expected or under way, or was in the last `within` seconds."""
        return self._calls > 0 or time.monotonic() < max(self._expected_until, self._last_end + within)

    def give_way(self, deadline: float) -> None:
        """Waits for urgent work to end, but not past this reading of the monotonic clock."""
        while self.busy(_ANSWER_SECONDS) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))


def pause_for(urgent: Sequence[Precedence], seconds: float, until: float = math.inf) -> Pause:
    """Gives way to any of these that is busy, for `seconds` over all its calls. Cheap while none is.

    `until` is a reading of the monotonic clock that it never waits past.
    """

    def pause() -> None:
        nonlocal seconds
        for work in urgent:
            if seconds > 0 and work.busy():
                deadline = min(time.monotonic() + seconds, until)
                work.give_way(deadline)
                seconds = deadline - time.monotonic()

    return pause


def take_a_break() -> None:
    """Lets go of the core: a call that is woken there can't begin until then."""
    time.sleep(0)  # Not sched_yield, which keeps the interpreter.


def with_breaks(pause: Pause, until: float = math.inf) -> Pause:
    """Also takes a break now and then."""
    next_break, left = float("-inf"), _BREAKS_SECONDS

    def pause_or_break() -> None:
        nonlocal next_break, left
        if left > 0 and next_break < (began := time.monotonic()) < until:
            take_a_break()
            ended = time.monotonic()
            next_break, left = ended + _STRETCH_SECONDS, left - (ended - began)
        pause()

    return pause_or_break


def pausing(items: Iterable[T], pause: Pause) -> Iterator[T]:
    for item in items:
        pause()
        yield item


def no_pause() -> None:
    pass
