"""The leader's chores: recovery, the sweep of orphans, and telling pods what befell their MPS daemon."""

from collections.abc import Callable

from aliquot.claims.preparer import StateUnknown
from aliquot.claims.recovery import Recovery
from aliquot.claims.service import Outcome
from aliquot.enforcement.mailbox import Mailbox
from aliquot.kube.events import Events
from aliquot.kube.pods import NodePods
from aliquot.kubelet.sockets import Sockets
from aliquot.model.allocation import ClaimRef
from aliquot.model.errors import Overlap
from aliquot.system.loops import Loop

_RECOVERY_SECONDS = 30
_UNSETTLED_SECONDS = 3
_SOON_SECONDS = 1
_MPS_SECONDS = 2


class Upkeep:
    def __init__(
        self,
        recovery: Recovery,
        mailbox: Mailbox,
        pods: NodePods,
        events: Events,
        sockets: Sockets,
        active: Callable[[], bool],
    ) -> None:
        self._recovery = recovery
        self._mailbox = mailbox
        self._pods = pods
        self._events = events
        self._sockets = sockets
        self._active = active
        self._told: dict[str, tuple[int, int]] = {}
        self._swept = self._urgent = False
        # Apart, so that an API outage holds up nothing that is local.
        self._mending = Loop(
            "mend", self._mend, lambda: _UNSETTLED_SECONDS if recovery.unsettled else _RECOVERY_SECONDS
        )
        self._sweeping = Loop(
            "sweep", self._sweep, lambda: _RECOVERY_SECONDS if self._swept else _SOON_SECONDS
        )
        self.loops = [self._mending, self._sweeping, Loop("mps", self._tell_tenants, _MPS_SECONDS)]

    def wake(self) -> None:
        self._mending.wake()
        self._sweeping.wake()

    def claim_changed(self, outcome: Outcome) -> None:
        """The holder may be an orphan, or may have lost its record."""
        if isinstance(outcome.error, Overlap | StateUnknown):
            self._urgent = True
            self._sweeping.wake()

    def _mend(self) -> None:
        if self._active():
            self._recovery.mend()
            self._sockets.remove_stale()

    def _sweep(self) -> None:
        self._swept = self._active() and self._pods.synced
        if self._swept:
            self._recovery.rebuild()
            urgent, self._urgent = self._urgent, False
            self._recovery.sweep(self._runs, urgent=urgent)

    def _runs(self, claim: ClaimRef) -> bool:
        return any(pod.phase == "Running" for pod in self._pods.using(claim))

    def _tell_tenants(self) -> None:
        if not self._active() or not self._pods.synced:
            return
        told = {}
        for status in self._mailbox.statuses():
            request = status.request
            told[request.id] = counts = (status.restarts, status.server_failures)
            if counts == self._told.get(request.id, (0, 0)):
                continue
            if status.restarts > self._told.get(request.id, (0, 0))[0]:
                reason, what = "MpsDaemonRestarted", "daemon was restarted"
            else:
                reason, what = "MpsServerFailed", "server exited"
            message = (
                f"The MPS {what} under claim {request.claim.name} on {request.gpu}. "
                "Processes that used it have lost the GPU, and any that started meanwhile are outside MPS: "
                "restart the pod"
            )
            for pod in self._pods.using(request.claim):
                self._events.emit(pod.subject, reason, message, key=f"{request.id} {status.restarts}")
        self._told = told
