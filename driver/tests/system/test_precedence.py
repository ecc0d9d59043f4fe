import threading
import time

from aliquot.system.precedence import Precedence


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
