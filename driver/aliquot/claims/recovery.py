"""Makes the node match its prepared claims without being asked, and lets go of claims that have ended."""

import contextlib
from collections.abc import Callable, Iterator

import structlog

from aliquot.claims.outfitter import Outfitter
from aliquot.claims.preparer import Preparer, live_processes
from aliquot.claims.source import ClaimGone, ClaimSource
from aliquot.claims.store import Store
from aliquot.kube.client import ApiError
from aliquot.model.allocation import ClaimRef
from aliquot.model.errors import AliquotError
from aliquot.model.share import PreparedClaim

log = structlog.get_logger()


class Recovery:
    def __init__(
        self,
        store: Store,
        outfitter: Outfitter,
        preparer: Preparer,
        source: ClaimSource,
        publish_status: Callable[[PreparedClaim], object],
    ) -> None:
        self._store = store
        self._outfitter = outfitter
        self._preparer = preparer
        self._source = source
        self._publish_status = publish_status
        self._announced: dict[str, PreparedClaim] = {}
        self._errors: dict[str, str] = {}
        self.unsettled = False
        """Some claim is waiting for its daemon, so the next `mend` should come soon."""

    def mend(self) -> None:
        """Restores CDI specs and MPS requests, as after a reboot. One claim's trouble stops no other."""
        self._store.reload()
        self._remove_unfinished()
        in_force, self.unsettled = {}, False
        for known in self._store.records():
            with self._about(known.claim):
                record = self._preparer.mend(known.claim.uid)
                if record and self._outfitter.in_force(record):
                    in_force[record.claim.uid] = record
                elif record:
                    self.unsettled = True
        for uid, record in in_force.items():
            if self._announced.get(uid) != record:
                self._publish_status(record)
        self._announced = in_force

    def rebuild(self) -> None:
        """Gives a record back to each claim that has lost its own."""
        set_up = self._outfitter.uids()
        self._store.reload()
        lost = (set_up - {record.claim.uid for record in self._store.records()}) | self._store.damaged()
        if not lost:
            return
        found = self._source.find(lost)
        for claim, item in found.items():
            with self._about(claim):
                if "allocation" in item.get("status", {}):
                    lost.discard(claim.uid)
                    self._preparer.adopt(claim, self._source.assignments(item))
        # The whole list came back, so these have truly ended.
        for uid in lost:
            with self._about(ClaimRef("", "", uid)):
                self._preparer.unprepare(uid)

    def sweep(self, has_pods: Callable[[ClaimRef], bool]) -> None:
        """Unprepares claims that the kubelet has forgotten. An API error never counts as "gone"."""
        for record in self._store.records():
            if not has_pods(record.claim) and self._has_ended(record.claim) and not live_processes(record):
                with self._about(record.claim):
                    self._preparer.unprepare(record.claim.uid)
                    log.info("orphan removed")
        self._errors = {
            record.claim.uid: self._errors.get(record.claim.uid, "") for record in self._store.records()
        }

    def _has_ended(self, claim: ClaimRef) -> bool:
        try:
            return "allocation" not in self._source.get(claim).get("status", {})
        except ClaimGone:
            return True

    def _remove_unfinished(self) -> None:
        for uid in self._store.unfinished() | self._outfitter.specs.unfinished():
            with self._store.claim_lock(uid):
                self._outfitter.specs.remove_unfinished(uid)
                self._store.remove_unfinished(uid)

    @contextlib.contextmanager
    def _about(self, claim: ClaimRef) -> Iterator[None]:
        with structlog.contextvars.bound_contextvars(claim=str(claim), uid=claim.uid):
            try:
                yield
            except ApiError:
                raise
            except (AliquotError, OSError) as error:
                if self._errors.get(claim.uid) != str(error):
                    log.warning("not recovered", error=str(error))
                self._errors[claim.uid] = str(error)
