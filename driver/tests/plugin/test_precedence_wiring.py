"""What gives way to a Prepare in a running plugin, and what it leaves to its loops."""

import os
from types import SimpleNamespace

import pytest

from aliquot.cli import metrics_wiring, watchdog_wiring
from aliquot.config.node import NodeConfig
from aliquot.metrics.exporter import Exporter
from aliquot.model.allocation import ClaimRef
from aliquot.model.share import PreparedClaim
from aliquot.plugin import http
from aliquot.system import clock
from aliquot.system.precedence import Precedence
from tests.plugin.running import until


def test_a_prepare_call_is_expected_as_it_arrives(make, monkeypatch):
    expecting = []
    monkeypatch.setattr(Precedence, "expect", lambda self: expecting.append(self))

    plugin = make().start()  # Its probe is an empty Prepare.

    assert set(expecting) == {plugin.node.prepares}


def test_requests_beside_a_prepare_that_hangs_share_one_wait_and_are_answered(make, monkeypatch):
    plugin, deadlines, now = make().start(), [], [0]
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=lambda: now[0]))
    prepares, give_way = plugin.node.prepares, plugin.node.prepares.give_way
    monkeypatch.setattr(prepares, "give_way", lambda until: deadlines.append(until) or give_way(until))

    with prepares.urgent():
        for now[0] in (0, 0.02, 0.04, 1):
            assert plugin.probe("/other")[0] == 404

    assert deadlines == [0.015, 0.015, 0.015, 1.015]


def test_a_scrape_runs_as_batch_work_and_leaves_its_thread_as_it_was(make, monkeypatch):
    node, before = make().node, os.sched_getscheduler(0)
    metrics_wiring.attach(node, watchdog_wiring.attach(node))
    monkeypatch.setattr(Exporter, "metrics", lambda self: os.sched_getscheduler(0))

    assert node.routes["/metrics"]()[1] == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == before


def test_a_scrape_is_answered_where_batch_scheduling_is_refused(make, monkeypatch):
    def refuse(*_):
        raise PermissionError

    node = make().node
    metrics_wiring.attach(node, watchdog_wiring.attach(node))
    monkeypatch.setattr(os, "sched_setscheduler", refuse)

    assert b"aliquot_build_info{" in node.routes["/metrics"]()[1]


def test_a_scrape_leaves_receipts_to_the_meters_loop(make):
    plugin = make()
    node, now = plugin.node, clock.now("boot")
    metrics_wiring.attach(node, watchdog_wiring.attach(node))
    [meter] = (loop for loop in node.loops if loop.name == "meter")
    node.loops.remove(meter)
    plugin.start()
    until(node.active)
    claim = ClaimRef("team", "job", "uid")
    record = PreparedClaim(claim=claim, grants=(), boot_id="boot", driver_version="615", prepared=now)
    with node.store.claim_lock(claim.uid):  # Or the sweep at start-up can take the half-written file.
        node.store.save(record)
        node.store.remove(claim.uid, now)
    released = plugin.settings.state_dir / "released"

    assert "aliquot_meter_time_seconds{" in plugin.probe("/metrics")[1]
    assert len(list(released.iterdir())) == 1

    node.loops.append(meter)
    meter.start()
    until(lambda: not list(released.iterdir()))


@pytest.mark.parametrize(("sample_seconds", "wait"), [(1, 1), (300, 5)])
def test_receipts_do_not_pile_up_where_samples_are_rare(make, monkeypatch, sample_seconds, wait):
    node = make().node
    monkeypatch.setattr(type(node), "config", NodeConfig(sample_seconds=sample_seconds))
    metrics_wiring.attach(node, watchdog_wiring.attach(node))

    assert [loop._interval() for loop in node.loops if loop.name == "meter"] == [wait]
