import errno

import pytest
import yaml

from aliquot import sim
from aliquot.config.node import APPLICATION_XIDS, NodeConfig
from aliquot.hardware.discovery import Scanner
from aliquot.health.marks import Marks
from aliquot.health.monitor import PROBATION_SECONDS, Monitor
from aliquot.model.share import Moment
from aliquot.system import files
from tests.hardware.timeouts import PatientNvml


class Machine:
    def __init__(self, folder, driver=615, **keys):
        (folder / "profile.yaml").write_text(yaml.safe_dump({"base": "l4x2", "driver": driver, **keys}))
        self.folder, spec = folder, str(folder / "profile.yaml")
        self.host, self.sim = sim.simulate(spec, folder), sim.control(spec, folder)
        self.seconds = 0
        self.restart()
        assert self.sick() == {}

    def restart(self):
        self.nvml = PatientNvml(self.host, self.sim)
        self.scanner, self.marks = Scanner(self.host, self.nvml), Marks(self.folder / "health")
        self.monitor = Monitor(self.nvml, self.marks, self.now)

    def now(self):
        return Moment(0, self.seconds * 10**9, self.host.boot_id())

    def sick(self, **config):
        inventory = self.scanner.scan()
        self.names = {gpu.index: gpu.name for gpu in inventory.gpus}
        found = self.monitor.faults(inventory, NodeConfig(**config))
        return {gpu.index: found[gpu.name] for gpu in inventory.gpus if gpu.name in found}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_application_xids_and_corrected_errors_change_nothing(machine):
    for xid in APPLICATION_XIDS:
        machine.sim.xid(0, xid)
    machine.sim.ecc(0, double_bit=False)

    assert machine.sick() == {}


def test_a_fatal_xid_outlasts_a_harmless_one_and_a_restart_and_ends_with_the_recovery(machine):
    machine.sim.xid(1, 74)
    assert machine.sick() == {1: "Xid 74 (an NVLink error); it needs a reset"}

    machine.sim.xid(1, 13)
    assert "Xid 74" in machine.sick()[1]
    machine.restart()
    machine.seconds += 10 * PROBATION_SECONDS
    assert "Xid 74" in machine.sick()[1]

    machine.sim.recover(1)
    assert machine.sick() == {}
    machine.sim.xid(1, 120)
    assert "Xid 120" in machine.sick()[1]


def test_an_xid_that_asks_for_no_reset_ends_after_a_time_with_no_other(machine):
    for _ in range(2):
        machine.sim.xid(0, 94, reset=False)
        assert "Xid 94" in machine.sick()[0]
        machine.restart()
        machine.seconds += PROBATION_SECONDS - 1
        assert "5 minutes" in machine.sick()[0]

    machine.seconds += 1
    assert machine.sick() == {}


def test_the_list_of_ignored_xids_replaces_the_default(machine):
    machine.sim.xid(0, 94, reset=False)
    machine.sim.xid(1, 31)

    assert machine.sick(ignored_xids=frozenset({94})).keys() == {1}


def test_a_fault_from_while_the_plugin_was_down_is_found_by_polling(machine):
    machine.sim.xid(0, 64)
    machine.sim.xid(1, 119)
    machine.restart()

    assert machine.sick() == {
        0: "it has run out of spare memory rows, and needs replacing",
        1: "it needs a reset",
    }


@pytest.mark.parametrize("xid", [True, False])
def test_a_lost_gpu_is_sick_until_it_is_back(machine, xid):
    machine.sim.lose(0, xid=xid)
    for _ in range(2):
        [cause] = machine.sick().values()
        assert "lost" in cause
        assert ("Xid 79" in cause) == xid

    machine.sim.recover()
    assert machine.sick() == {}


def test_a_hanging_gpu_hides_no_other_gpus_fault(machine):
    machine.sim.hang(0)
    machine.sim.xid(1, 48)
    try:
        sick = machine.sick()
    finally:
        machine.sim.recover()

    assert "has not answered" in sick[0]
    assert 1 in sick


def test_a_driver_that_names_no_recovery_action_is_judged_by_its_memory_errors(tmp_path):
    machine = Machine(tmp_path, driver=550)

    machine.sim.ecc(0)
    assert machine.sick() == {
        0: "Xid 48 (a double-bit ECC error); it has had memory errors, and needs a reset"
    }

    machine.sim.recover()
    assert machine.sick() == {}


@pytest.mark.parametrize("remedy", ["delete", "reboot"])
def test_where_nothing_shows_a_recovery_the_fault_stays_until_the_admin_acts(tmp_path, remedy):
    machine = Machine(tmp_path, driver=550)
    machine.sim.xid(0, 74)
    machine.sick()
    machine.seconds += 10 * PROBATION_SECONDS
    mark = machine.marks.path(machine.names[0])
    assert f"delete {mark}" in machine.sick()[0]

    (mark.unlink if remedy == "delete" else machine.sim.reboot)()

    assert machine.sick() == {}


def test_a_gpu_that_supports_no_health_query_is_healthy(tmp_path):
    queries = ["RegisterEvents", "GetFieldValues", "GetRemappedRows", "GetTotalEccErrors"]
    machine = Machine(tmp_path, gpus=[{"unsupportedCalls": [f"nvmlDevice{name}" for name in queries]}, {}])

    machine.sim.xid(1, 48)

    assert machine.sick().keys() == {1}


def test_a_full_disk_hides_no_fault_and_the_mark_is_written_later(machine, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    machine.sim.xid(0, 94, reset=False)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomic", full)
        assert machine.sick().keys() == machine.sick().keys() == {0}

    machine.sick()
    machine.restart()
    assert machine.sick().keys() == {0}


def test_xids_are_heard_again_after_the_driver_was_let_go(machine):
    machine.monitor.close()
    machine.nvml.close()
    machine.sick()

    machine.sim.xid(0, 94, reset=False)

    assert machine.sick().keys() == {0}
