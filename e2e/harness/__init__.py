"""A real Kubernetes cluster in private namespaces, and the means to run Aliquot and pods on it."""

from e2e.harness import builders, tools, verdicts
from e2e.harness.api import Api, ApiError
from e2e.harness.builders import DRIVER
from e2e.harness.cluster import REPOSITORY, Cluster
from e2e.harness.driver import CDI_DIR, MPS_DIR, PLUGIN_DIR, SIM_DIR, Driver
from e2e.harness.errors import HarnessError, UnsupportedHostError
from e2e.harness.flavours import FLAVOURS, Flavour
from e2e.harness.images import BUSYBOX
from e2e.harness.keeper import NODE_IP, NODE_NAME
from e2e.harness.process import Process
from e2e.harness.waiting import wait_for
from e2e.harness.workloads import EXAMPLES, Namespace

__all__ = [
    "BUSYBOX",
    "CDI_DIR",
    "DRIVER",
    "EXAMPLES",
    "FLAVOURS",
    "MPS_DIR",
    "NODE_IP",
    "NODE_NAME",
    "PLUGIN_DIR",
    "REPOSITORY",
    "SIM_DIR",
    "Api",
    "ApiError",
    "Cluster",
    "Driver",
    "Flavour",
    "HarnessError",
    "Namespace",
    "Process",
    "UnsupportedHostError",
    "builders",
    "tools",
    "verdicts",
    "wait_for",
]
