"""`aliquot mps`: runs the MPS daemons that the plugin asks for, so that tenants outlive the plugin."""

import contextlib
import os
import select
import stat
import threading
from functools import partial
from pathlib import Path

import structlog

from aliquot.enforcement import mps_v2, programs
from aliquot.enforcement.keeper import Keeper
from aliquot.enforcement.mailbox import Mailbox, Request
from aliquot.hardware.host import Host
from aliquot.system.locks import Lease

log = structlog.get_logger()

_RESCAN_SECONDS = 5
_SHM = Path("/dev/shm")


class Supervisor:
    def __init__(self, host: Host, run_dir: Path) -> None:
        self._mailbox = Mailbox(run_dir)
        self._find_program = partial(programs.find, host, run_dir, mps_v2.PROGRAM)
        self._keepers: dict[str, Keeper] = {}
        self._requests: dict[str, Request] = {}
        self._stopped = threading.Event()

    def run(self) -> None:
        """Until `stop`. The daemons are left running, for the next supervisor to adopt."""
        lease = Lease(self._mailbox.folder / "supervisor.lock")
        if not lease.acquire():
            log.warning("another `aliquot mps` runs on this node; waiting for it to end")
        while not lease.acquire():
            if self._stopped.wait(0.2):
                return
        _open_shm()
        bell = self._mailbox.listen()
        log.info("supervising", folder=str(self._mailbox.folder))
        try:
            while not self._stopped.is_set():
                self._assign()
                select.select([bell], [], [], _RESCAN_SECONDS)
                with contextlib.suppress(BlockingIOError):
                    os.read(bell, 1 << 16)
        finally:
            for keeper in self._keepers.values():
                keeper.loop.stop()
            for keeper in self._keepers.values():
                keeper.loop.stop(timeout=5)
            os.close(bell)
            lease.release()

    def stop(self) -> None:
        self._stopped.set()
        self._mailbox.ring()

    def _assign(self) -> None:
        statuses = self._mailbox.statuses()
        # A request that can't be read is no reason to end its tenant's work.
        known = {status.request.id: status.request for status in statuses} | self._requests
        found = {grant: request or known.get(grant) for grant, request in self._mailbox.requests().items()}
        self._requests = {grant: request for grant, request in found.items() if request}
        wanted: dict[str, dict[str, Request]] = {path.name: {} for path in self._mailbox.daemons.glob("*")}
        wanted |= {name: {} for name in (*self._keepers, *(status.request.daemon for status in statuses))}
        for grant, request in self._requests.items():
            wanted.setdefault(request.daemon, {})[grant] = request
        for name, requests in wanted.items():
            self._keep(name, requests)

    def _keep(self, name: str, requests: dict[str, Request]) -> None:
        keeper = self._keepers.get(name)
        if keeper is None:
            keeper = self._keepers[name] = Keeper(name, self._mailbox, self._find_program, self._mailbox.ring)
            keeper.assign(requests)
            keeper.loop.start()
        elif keeper.idle and not requests:
            self._keepers.pop(name).loop.stop()
        else:
            keeper.assign(requests)


def _open_shm() -> None:
    """Tenants of any UID may share it, and the kubelet creates a pod's folder for root alone."""
    if _SHM.is_dir() and stat.S_IMODE(_SHM.stat().st_mode) == 0o755:
        _SHM.chmod(0o1777)
