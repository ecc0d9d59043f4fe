"""A real one-node Kubernetes cluster."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import requests

from e2e.harness import components, credentials, images, tools, turns
from e2e.harness.api import Api, ApiError, Object
from e2e.harness.errors import HarnessError
from e2e.harness.flavours import FLAVOURS, Flavour
from e2e.harness.keeper import NODE_IP, NODE_NAME
from e2e.harness.node import Argument, Environment, Node, check_host, checked
from e2e.harness.process import Process
from e2e.harness.waiting import TIMEOUT, wait_for

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
SCHEDULER_PORT = 10259

_BOOT_TIMEOUT = 180
_LESS_COLLECTING = {"GOGC": "400"}  # trades memory for a quicker start
_NOT_UP_YET = (ApiError, requests.RequestException)


class Cluster:
    """Use `with Cluster.start() as cluster:`, or in tests the `cluster` fixture."""

    def __init__(self, flavour: Flavour, node: Node):
        self.flavour = flavour
        self.node = node
        self.folder = node.folder
        self.components: dict[str, Process] = {}
        self.keep_logs = False
        self._token = credentials.create(self.folder)
        authority = self.folder / "tls.crt"
        server = f"https://127.0.0.1:{node.forward(443)}"
        self.api = Api(server, authority, self._token, flavour.resource_api)
        self.kubeconfig = self.write_kubeconfig("kubeconfig", self._token)
        self.write_kubeconfig("kubeconfig-node", self._token, on_node=True)

    @classmethod
    def start(
        cls,
        flavour: str | Flavour = "default",
        *,
        scheduler_config: Path | Object | None = None,
        detached: bool = False,
        purpose: str = "",
    ) -> "Cluster":
        """Wait for this machine's turn, then boot. Unless `detached`, it dies with this process."""
        check_host()
        flavour = FLAVOURS[flavour] if isinstance(flavour, str) else flavour
        programs = [tools.kubernetes(flavour.version), tools.node_programs() / "usr/bin", SCRIPTS]
        with turns.take_turn(purpose or " ".join([Path(sys.argv[0]).name, *sys.argv[1:]])) as turn:
            folder = Path(tempfile.mkdtemp(prefix="aliquot-e2e-"))
            node = Node.start(folder, programs, turn, detached=detached)
        try:
            cluster = cls(flavour, node)
            cluster._boot(scheduler_config)
        except BaseException as error:
            node.stop()
            error.add_note(f"The cluster's logs are in {node.logs}")
            raise
        return cluster

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception):
            self.keep_logs = True
            error.add_note(f"The cluster's logs are in {self.node.logs}")
        self.stop()

    def stop(self) -> None:
        """End the cluster and remove its files, unless `keep_logs` is set."""
        self.api.session.close()
        self.node.stop()
        if not self.keep_logs:
            shutil.rmtree(self.folder)

    @property
    def env(self) -> dict[str, str]:
        """The environment for a program that runs outside the node and uses the cluster."""
        return {
            **os.environ,
            "PATH": os.pathsep.join([self.node.env["PATH"], os.environ.get("PATH", "")]),
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kubectl-cache"),
            "no_proxy": "127.0.0.1",
            "NO_PROXY": "127.0.0.1",
        }

    def run(
        self,
        *command: Argument,
        env: Environment | None = None,
        stdin: str = "",
        check: bool = True,
        timeout: float = TIMEOUT,
    ) -> "subprocess.CompletedProcess[str]":
        """Run a client such as helm or `aliquot top` outside the node, as a user would."""
        done = subprocess.run(
            [str(part) for part in command],
            env={**self.env, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        return checked(done) if check else done

    def kubectl(self, *arguments: Argument, stdin: str = "") -> str:
        """Run kubectl and return what it prints. To see it fail, use `run(..., check=False)`."""
        return self.run("kubectl", *arguments, stdin=stdin).stdout

    def write_kubeconfig(self, name: str, token: str, *, on_node: bool = False) -> Path:
        """Write a kubeconfig for the holder of a token, to be used outside or on the node."""
        server = f"https://{NODE_IP}" if on_node else self.api.server
        return credentials.write_kubeconfig(self.folder / name, server, self.api.authority, token)

    def install_classes(self) -> None:
        """Apply the DeviceClasses that Aliquot ships, in the API version that this server has."""
        files = sorted((REPOSITORY / "deviceclasses").glob("*.yaml"))
        text = "\n---\n".join(path.read_text() for path in files)
        text = text.replace("resource.k8s.io/v1\n", f"{self.flavour.resource_api}\n")
        self.kubectl("apply", "--validate=false", "-f", "-", stdin=text)

    def import_image(self, archive: Path) -> None:
        """Make the images in a Docker or OCI archive available to pods."""
        self.node.run("ctr", "--namespace=k8s.io", "images", "import", archive, timeout=300)

    def stop_api_server(self) -> None:
        """Begin an outage."""
        self.components["apiserver"].kill()

    def start_api_server(self) -> None:
        """Start the API server, unless it runs, and wait until it is ready."""
        if "apiserver" not in self.components or not self.components["apiserver"].running:
            self._spawn("apiserver", components.api_server(self.folder, self.flavour))
        self._until(lambda: self.api.request("GET", "/readyz"), "apiserver")

    def stop_kubelet(self) -> None:
        """Kill the kubelet. Containers keep running."""
        self.components["kubelet"].kill()

    def restart_kubelet(self) -> None:
        """Kill the kubelet, if it runs, start it, and wait until it serves again."""
        if "kubelet" in self.components:
            self.stop_kubelet()
        self._spawn("kubelet", components.kubelet(self.folder, self.flavour))
        self._wait_for_kubelet()

    def stop_scheduler(self) -> None:
        """Kill the scheduler, so that pods stay pending until `restart_scheduler`."""
        self.components["scheduler"].kill()

    def restart_scheduler(self, config: Path | Object | None = None) -> None:
        """Start a fresh scheduler with this KubeSchedulerConfiguration, or with the defaults."""
        self.stop_scheduler()
        self._spawn("scheduler", components.scheduler(self.folder, self.flavour, config))
        self._until(lambda: self.scheduler_get("/readyz"), "scheduler")

    def scheduler_get(self, path: str) -> str:
        """Read one of the scheduler's own endpoints, such as `/metrics`."""
        url = f"https://127.0.0.1:{self.node.forward(SCHEDULER_PORT)}{path}"
        response = self.api.session.get(url, headers={"Authorization": ""}, timeout=TIMEOUT)
        response.raise_for_status()
        return response.text

    def recover(self) -> None:
        """Start again whatever a test has left stopped."""
        self.start_api_server()
        if not self.components["scheduler"].running:
            self.restart_scheduler()
        if self.flavour.kubelet and not self.components["kubelet"].running:
            self.restart_kubelet()

    def _boot(self, scheduler_config: Path | Object | None) -> None:
        self._spawn("etcd", components.etcd(self.folder))
        self._spawn("apiserver", components.api_server(self.folder, self.flavour))
        if self.flavour.kubelet:
            self._spawn("containerd", components.containerd(self.folder))
            self._until(self.node.path("/run/containerd/containerd.sock").exists, "containerd")
            self.import_image(images.write_busybox(self.folder / "disk/busybox.tar"))
        self.start_api_server()
        if self.flavour.kubelet:
            self._spawn("kubelet", components.kubelet(self.folder, self.flavour))
        self._spawn("controllers", components.controller_manager(self.folder, self.flavour))
        self._spawn("scheduler", components.scheduler(self.folder, self.flavour, scheduler_config))
        self._until(lambda: self.api.find("ServiceAccount", "default", "default"), "controllers")
        self._until(lambda: self.scheduler_get("/readyz"), "scheduler")
        if self.flavour.kubelet:
            self._wait_for_kubelet()
            self._until(self._node_takes_pods, "kubelet")

    def _wait_for_kubelet(self) -> None:
        health = f"/api/v1/nodes/{NODE_NAME}/proxy/healthz"
        self._until(lambda: self.api.request("GET", health), "kubelet")

    def _node_takes_pods(self) -> bool:
        node = self.api.get("Node", NODE_NAME)
        conditions = {item["type"]: item["status"] for item in node["status"]["conditions"]}
        return conditions["Ready"] == "True" and not node["spec"].get("taints")

    def _spawn(self, name: str, command: Sequence[str]) -> None:
        self.components[name] = self.node.spawn(name, *command, env=_LESS_COLLECTING)

    def _until(self, ready: Callable[[], object], name: str) -> None:
        process = self.components[name]

        def alive_and_ready() -> object:
            process.check()
            return ready()

        try:
            wait_for(alive_and_ready, f"{name} to be ready", _BOOT_TIMEOUT, ignoring=_NOT_UP_YET)
        except TimeoutError as error:
            raise HarnessError(f"{error}:\n{process.output()[-3000:]}") from error
