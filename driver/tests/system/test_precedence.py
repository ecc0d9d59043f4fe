import threading
import time
from types import SimpleNamespace

import pytest

from aliquot.system import precedence as module
from aliquot.system.precedence import Precedence, pause_for, with_breaks


def test_background_work_resumes_when_the_urgent_work_has_ended():
    precedence, order = Precedence(), []

    def background():
        precedence.give_way(time.monotonic() + 60)
        order.append("background")

    with precedence.urgent():
        thread = threading.Thread(target=background)
        thread.start()
        thread.join(0.05)
        order.append("urgent")
    thread.join()

    assert order == ["urgent", "background"]
    assert (precedence.busy(), precedence.busy(within=60)) == (False, True)


def test_it_gives_way_no_longer_than_its_deadline():
    precedence = Precedence()

    with precedence.urgent():
        precedence.give_way(time.monotonic() - 1)
        assert precedence.busy()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(module, "time", clock)
    return clock


def test_work_that_is_expected_but_never_begins_holds_others_up_only_briefly(clock):
    idle, awaited = Precedence(), Precedence()
    pause = pause_for([idle, awaited], 60)
    pause()
    assert clock.now == 0

    awaited.expect()
    pause()

    assert 0 < clock.now < 0.01
    assert not awaited.busy()


def test_the_pauses_of_one_piece_of_work_share_its_allowance(clock):
    precedence = Precedence()
    pause = pause_for([precedence], 0.05)

    for _ in range(1000):
        clock.sleep(1)
        precedence.expect()
        pause()

    assert clock.now - 1000 == pytest.approx(0.05)


@pytest.mark.parametrize(("break_lasts", "breaks"), [(0, 50), (0.004, 3)])
def test_work_takes_a_break_after_each_stretch_until_the_breaks_prove_long(clock, break_lasts, breaks):
    taken, paused, work = [], [], clock.sleep
    clock.sleep = lambda seconds: taken.append(seconds) or work(break_lasts)
    pause = with_breaks(lambda: paused.append(clock.now))

    for _ in range(100):
        pause()
        work(0.0002)

    assert (len(taken), len(paused)) == (breaks, 100)


@pytest.mark.parametrize(("begins", "ends"), [(0, 0.02), (0.015, 0.02), (0.03, 0.03)])
def test_waits_and_breaks_end_at_the_deadline_however_late_the_work_begins(clock, begins, ends):
    precedence, wait, breaks = Precedence(), clock.sleep, []
    clock.now, clock.sleep = begins, lambda seconds: wait(seconds) if seconds else breaks.append(clock.now)
    pause = with_breaks(pause_for([precedence], 0.02, until=0.02), until=0.02)

    with precedence.urgent():
        for _ in range(10):
            pause()

    assert clock.now == pytest.approx(ends)
    assert breaks == ([begins] if begins < 0.02 else [])
