"""The node: private namespaces in which the whole cluster runs, seen from outside them."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from e2e.harness import tools
from e2e.harness.errors import HarnessError, UnsupportedHostError
from e2e.harness.process import Process
from e2e.harness.waiting import TIMEOUT, wait_for

Argument = str | int | os.PathLike[str]
Environment = Mapping[str, str]

_HERE = Path(__file__).parent
_PLAIN_PYTHON = (sys.executable, "-I", "-S")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_JOIN_CGROUPS = 'until [ "$1" = -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
_CAP_SYS_ADMIN = 1 << 21


def check_host() -> None:
    """Raise `UnsupportedHostError`, saying what is needed, unless a cluster can run here."""
    if sys.platform != "linux":
        raise UnsupportedHostError("the test cluster needs Linux: run this in a Linux VM, as root")
    if os.geteuid():
        raise UnsupportedHostError("the test cluster needs root to run a kubelet: use sudo")
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if not int(status["CapEff"], 16) & _CAP_SYS_ADMIN:
        raise UnsupportedHostError("the test cluster needs CAP_SYS_ADMIN: use a VM or a privileged container")
    if not shutil.which("nsenter"):
        raise UnsupportedHostError("the test cluster needs nsenter: install util-linux")


def checked(done: "subprocess.CompletedProcess[str]") -> "subprocess.CompletedProcess[str]":
    """Return a finished command, or raise with its output if it failed."""
    if done.returncode:
        raise HarnessError(f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


class Node:
    """A running node. Its /run, /var/lib/kubelet, /var/log, /etc/cdi and network are its own.

    It shares every other path with the machine, so programs and test files need no copying.
    """

    def __init__(self, folder: Path, keeper: "subprocess.Popen[str] | None" = None):
        """Attach to the node that keeps its files in `folder`."""
        facts = json.loads((folder / "node.json").read_text())
        self.folder = folder
        self.logs = folder / "logs"
        self.env: dict[str, str] = facts["env"]
        self._init: int = facts["init"]
        self._keeper_pid: int = facts["keeper"]
        self._cgroups = {name: Path(path) for name, path in facts["cgroups"].items()}
        self._keeper = keeper
        self._processes: list[Process] = []
        self._forwards: dict[tuple[str, int], int] = {}

    @classmethod
    def start(cls, folder: Path, programs: Sequence[Path], turn: TextIO, *, detached: bool = False) -> "Node":
        """Create a node that holds `turn` for life. Unless `detached`, it dies with this process."""
        (folder / "logs").mkdir()
        log = folder / "logs/keeper.log"
        busybox = tools.node_programs() / "usr/bin/busybox"
        command = [*_PLAIN_PYTHON, str(_HERE / "keeper.py"), str(folder), str(busybox)]
        with log.open("w") as errors:
            keeper = subprocess.Popen(
                command if detached else [*command, "--attached"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                pass_fds=[turn.fileno()],
                start_new_session=True,
            )
        assert keeper.stdout
        with keeper.stdout:
            report = keeper.stdout.readline()
        if not report:
            raise HarnessError(f"the node's namespaces could not be set up:\n{log.read_text()}")
        env = {
            "PATH": os.pathsep.join(map(str, [*programs, _SYSTEM_PATH])),
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "KUBECONFIG": str(folder / "kubeconfig-node"),
        }
        facts = json.loads(report) | {"keeper": keeper.pid, "env": env}
        (folder / "node.json").write_text(json.dumps(facts))
        return cls(folder, keeper)

    @property
    def running(self) -> bool:
        """Whether the node still exists."""
        try:
            command = Path(f"/proc/{self._keeper_pid}/cmdline").read_bytes()
        except OSError:
            return False
        return os.fsencode(self.folder) in command.split(b"\0")

    def stop(self) -> None:
        """End every process on the node, and remove its cgroups and disk."""
        if self.running:
            os.kill(self._keeper_pid, signal.SIGTERM)
        wait_for(lambda: not self.running, "the node to end")
        if self._keeper:
            assert self._keeper.stdin
            self._keeper.stdin.close()
            self._keeper.wait()
        for process in self._processes:
            process.wait()

    def path(self, path: str | os.PathLike[str]) -> Path:
        """The name, outside, of a path on the node. It is short enough for a unix socket.

        Do not `resolve()` it: absolute symbolic links would lead to the machine's own files.
        """
        inside = Path(path)
        if inside.is_relative_to("/var/run"):
            inside = "/run" / inside.relative_to("/var/run")
        return Path(f"/proc/{self._init}/root") / inside.relative_to("/")

    def command(self, *command: Argument, group: str = "commands") -> list[str]:
        """The command line that runs `command` on the node, in this working directory."""
        tracking = self._group(group)
        tracking.mkdir(exist_ok=True)
        cgroups = [tracking if path == tracking.parent else path for path in self._cgroups.values()]
        spaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        join = ["sh", "-c", _JOIN_CGROUPS, "sh", *cgroups, "--"]
        enter = ["nsenter", f"--target={self._init}", *spaces, "env", f"--chdir={Path.cwd()}"]
        return [str(part) for part in (*join, *enter, *command)]

    def run(
        self,
        *command: Argument,
        env: Environment | None = None,
        stdin: str = "",
        check: bool = True,
        timeout: float = TIMEOUT,
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command on the node, where KUBECONFIG, kubectl and ctr are ready."""
        done = subprocess.run(
            self.command(*command),
            env={**self.env, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        done.args = [str(part) for part in command]
        return checked(done) if check else done

    def spawn(
        self,
        name: str,
        *command: Argument,
        env: Environment | None = None,
        pass_fds: Sequence[int] = (),
    ) -> Process:
        """Start a program on the node. Its output is appended to `logs/NAME.log`."""
        log = self.logs / f"{name}.log"
        with log.open("ab") as output:
            start = output.tell()
            nsenter = subprocess.Popen(
                self.command(*command, group=name),
                env={**self.env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self._processes.append(Process(name, nsenter, log, start))
        return self._processes[-1]

    def kill_all(self, name: str) -> None:
        """Kill all that was spawned under `name` and all its descendants, daemons included."""
        for process in self._processes:
            if process.name == name:
                process.kill()
        members = self._group(name) / "cgroup.procs"

        def none_left() -> bool:
            pids = members.read_text().split() if members.exists() else []
            for pid in filter(None, map(int, pids)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(none_left, f"the processes of {name} to end")

    def processes(self) -> dict[int, list[str]]:
        """The command line of each process on the node, containers included, by its ID there."""
        found = {}
        for entry in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if line := (entry / "cmdline").read_text(errors="replace"):
                    found[int(entry.name)] = line.rstrip("\0").split("\0")
        return found

    def forward(self, port: int, host: str = "127.0.0.1") -> int:
        """A loopback port, outside, that leads to `host:port` inside. `host` may be a pod's IP."""
        if (host, port) not in self._forwards:
            with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
                fd = listener.fileno()
                self.spawn("relay", *_PLAIN_PYTHON, _HERE / "relay.py", fd, host, port, pass_fds=[fd])
                self._forwards[host, port] = listener.getsockname()[1]
        return self._forwards[host, port]

    def url(self, port: int, host: str = "127.0.0.1") -> str:
        """The address, outside, of an HTTP server inside."""
        return f"http://127.0.0.1:{self.forward(port, host)}"

    def _group(self, name: str) -> Path:
        """A cgroup that remembers what a program started, whoever has become its parent."""
        return (self._cgroups.get("") or self._cgroups["pids"]) / f"run-{name}"
