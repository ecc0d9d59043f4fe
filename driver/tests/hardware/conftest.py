import pytest
import yaml

from aliquot.hardware.discovery import Scanner
from aliquot.sim import control, simulate
from tests.hardware.timeouts import PatientNvml


class Machine:
    """A simulated host whose profile can be changed under a running scanner."""

    def __init__(self, folder):
        self.folder = folder

    def build(self, base, **keys):
        self.base = base
        self.host = self.change(**keys)
        self.sim = control(str(self.folder / "profile.yaml"), self.folder)
        self.scan = Scanner(self.host, PatientNvml(self.host, self.sim)).scan
        return self

    def change(self, **keys):
        (self.folder / "profile.yaml").write_text(yaml.safe_dump({"base": self.base, **keys}))
        return simulate(str(self.folder / "profile.yaml"), self.folder)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path).build
