"""The plugin's side of MPS: asks the supervisor for daemons, and takes its word for nothing."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from aliquot.enforcement import mps_v2, mps_v3, programs
from aliquot.enforcement.mailbox import Mailbox, Request
from aliquot.enforcement.tiers import MULTI_USER_BRANCH
from aliquot.hardware.host import Host
from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Driver
from aliquot.model.share import MpsRole, PreparedClaim
from aliquot.system.loops import wait_until

# With the rollback's wait, this stays inside the kubelet's 45 s.
_READY_SECONDS = 20
_TEARDOWN_SECONDS = 15
_SUPERVISOR_SECONDS = 5


def requests(record: PreparedClaim) -> list[Request]:
    return [
        Request(
            id=grant.id,
            claim=record.claim,
            role=grant.mps,
            gpu=grant.gpu,
            gpu_uuid=grant.gpu_uuid,
            limit_mib=grant.limit_mib,
            compute_percent=grant.compute_percent,
            multi_user=Driver(record.driver_version, (0, 0)).branch >= MULTI_USER_BRANCH,
        )
        for grant in record.grants
        if grant.mps
    ]


class MpsClient:
    def __init__(self, host: Host, run_dir: Path) -> None:
        self._host = host
        self._run_dir = run_dir
        self.mailbox = Mailbox(run_dir)

    def engage(self, wanted: Sequence[Request]) -> None:
        """Returns once each daemon's limit has been read back."""
        for request in wanted:
            self.mailbox.post(request)
        started = time.monotonic()
        for request in wanted:
            self._await(request, started)

    def served(self, request: Request) -> bool:
        status = self.mailbox.status(request.id)
        return status is not None and status.ready and status.request == request and status.runs()

    def release(self, grant_ids: Iterable[str]) -> None:
        """Waits for the memory to be free, if there is a supervisor. One that comes later cleans up then."""
        ids = list(grant_ids)
        for grant_id in ids:
            self.mailbox.withdraw(grant_id)
        if ids and self.mailbox.ring():
            wait_until(lambda: not any(map(self.mailbox.status, ids)), _TEARDOWN_SECONDS)

    def _await(self, request: Request, started: float) -> None:
        cause = "the daemon was not ready in time"
        supervised = False

        def in_force() -> bool:
            nonlocal cause, supervised
            status = self.mailbox.status(request.id)
            if status and status.request == request and status.error:
                raise AliquotError(f"MPS can't limit {request.gpu}: {status.error}")
            if self.served(request):
                try:
                    self._read_back(request)
                except AliquotError as error:
                    cause = str(error)  # The supervisor may be about to restart it.
                else:
                    return True
            supervised = supervised or self.mailbox.ring()
            if not supervised and time.monotonic() > started + _SUPERVISOR_SECONDS:
                raise AliquotError(
                    "this share needs MPS, but `aliquot mps` is not running on the node; start its pod, "
                    f"with the same --run-dir ({self._run_dir})"
                )
            return False

        if not wait_until(in_force, started + _READY_SECONDS - time.monotonic()):
            raise AliquotError(f"MPS can't limit {request.gpu}: {cause}; see the log of `aliquot mps`")

    def _read_back(self, request: Request) -> None:
        program = programs.find(self._host, self._run_dir, mps_v2.PROGRAM)
        pipe = self.mailbox.line(request.daemon)
        if request.role is MpsRole.NAMESPACE:
            mps_v3.Control(*program, pipe).verify(mps_v3.namespace_name(request.id), request.compute_percent)
        elif request.role is MpsRole.EVICTION:
            mps_v3.Control(*program, pipe).has_server()
        else:
            mps_v2.Control(*program, pipe).verify(*request.daemon_limits)
