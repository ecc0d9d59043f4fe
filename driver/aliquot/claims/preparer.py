"""Prepare and Unprepare. Each makes the node match the claim, so each is safe to repeat.

A claim's record is written first and removed last: whatever a crash leaves behind has a record that leads
to it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

import structlog
from msgspec.structs import replace

from aliquot.claims import plan
from aliquot.claims.outfitter import Outfitter
from aliquot.claims.store import Damaged, Store, check_uid
from aliquot.model import ledger
from aliquot.model.allocation import Assignment, ClaimRef
from aliquot.model.device import Catalog
from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Gpu, Inventory
from aliquot.model.share import GrantKind, PreparedClaim
from aliquot.system import clock, processes

log = structlog.get_logger()


class Hardware(Protocol):
    def current(self) -> tuple[Inventory, Catalog]: ...

    def boot_id(self) -> str: ...

    def require_idle(self, gpu: Gpu) -> None:
        """Raises if some process still holds memory there."""


class Preparer:
    def __init__(
        self, store: Store, outfitter: Outfitter, hardware: Hardware, on_damage: Callable[[str], object]
    ) -> None:
        """`on_damage` hears where a damaged state file has been kept."""
        self._store = store
        self._outfitter = outfitter
        self._hardware = hardware
        self._on_damage = on_damage

    def prepare(self, claim: ClaimRef, assignments: Sequence[Assignment]) -> PreparedClaim:
        inventory, catalog = self._hardware.current()
        with self._store.claim_lock(check_uid(claim.uid)):
            try:
                record = self._store.load(claim.uid)
            except Damaged:
                record = self._rebuild(claim, assignments, catalog)
            if record and [grant.asked for grant in record.grants] != list(assignments):
                self._release_earlier_allocation(record)
                record = None
            if record is None:
                return self._prepare_new(self._plan(claim, assignments, catalog), inventory, catalog)
            record = self._current(record, catalog)
            self._outfitter.set_up(record, inventory, catalog, wait=True)
            return record

    def unprepare(self, uid: str) -> None:
        """Needs neither the API nor the GPU driver."""
        with self._store.claim_lock(check_uid(uid)):
            try:
                record = self._store.load(uid)
            except Damaged:
                self._report_damage(uid)
                record = None
            if record:
                self._undo(record, receipt=True)
            else:
                self._outfitter.tear_down(uid, self._outfitter.mps_grants(uid))
                self._store.remove(uid)

    def mend(self, uid: str) -> PreparedClaim | None:
        """Puts back whatever a prepared claim has lost, and waits for nothing."""
        inventory, catalog = self._hardware.current()
        with self._store.claim_lock(uid):
            record = self._store.load(uid)
            if record:
                record = self._current(record, catalog)
                if self._outfitter.set_up(record, inventory, catalog, wait=False):
                    log.info("CDI spec rewritten")
            return record

    def adopt(self, claim: ClaimRef, assignments: Sequence[Assignment]) -> None:
        """Gives a record back to a claim that is set up, but whose state file is damaged or gone."""
        _, catalog = self._hardware.current()
        with self._store.claim_lock(check_uid(claim.uid)):
            with contextlib.suppress(Damaged):
                if self._store.load(claim.uid) or claim.uid not in self._outfitter.uids():
                    return
            self._rebuild(claim, assignments, catalog)

    def _plan(self, claim: ClaimRef, assignments: Sequence[Assignment], catalog: Catalog) -> PreparedClaim:
        boot_id = self._hardware.boot_id()
        return PreparedClaim(
            claim=claim,
            grants=plan.grants(claim.uid, assignments, catalog),
            boot_id=boot_id,
            driver_version=catalog.driver.version if catalog.driver else "",
            prepared=clock.now(boot_id),
        )

    def _prepare_new(self, record: PreparedClaim, inventory: Inventory, catalog: Catalog) -> PreparedClaim:
        for grant in record.grants:
            if grant.gpu in catalog.faults and grant.kind is not GrantKind.ADMIN:
                raise AliquotError(
                    f"{grant.gpu} is unhealthy: {catalog.faults[grant.gpu]}. "
                    "Delete the pod to have it scheduled again"
                )
        with self._store.changing(record.gpus):
            self._admit(record, catalog)
            self._store.save(record)
        try:
            for gpu in (grant.gpu for grant in record.grants if grant.kind is GrantKind.WHOLE):
                if not any(held.grant.kind is GrantKind.ADMIN for held in self._store.holdings(gpu)):
                    self._hardware.require_idle(catalog.gpus[gpu].gpu)
            self._outfitter.set_up(record, inventory, catalog, wait=True)
        except Exception:
            self._undo(record, receipt=False)
            raise
        return record

    def _admit(self, record: PreparedClaim, catalog: Catalog) -> None:
        if self._store.damaged():
            self._store.reload()
        for uid in self._store.damaged():
            if unknown := self._outfitter.specs.gpus(uid) & record.gpus:
                raise AliquotError(
                    f"the state of {min(unknown)} is being rebuilt, since the file of claim {uid} is damaged"
                )
        held = {gpu: self._store.holdings(gpu, except_uid=record.claim.uid) for gpu in record.gpus}
        for grant in record.grants:
            ledger.admit(grant, held[grant.gpu], catalog.gpus[grant.gpu].capacity_mib, catalog.max_shares)
            held[grant.gpu].append(ledger.Holding(record.claim, grant))

    def _current(self, record: PreparedClaim, catalog: Catalog) -> PreparedClaim:
        """After a reboot or a driver change the same slots may hold other cards, with other abilities."""
        version = catalog.driver.version if catalog.driver else record.driver_version
        if (record.boot_id, record.driver_version) == (self._hardware.boot_id(), version):
            return record
        self._outfitter.specs.remove(record.claim.uid)
        planned = self._plan(record.claim, [grant.asked for grant in record.grants], catalog)
        renewed = replace(planned, version=max(record.version, planned.version), prepared=record.prepared)
        self._outfitter.tear_down(record.claim.uid, _mps_grants(record))
        with self._store.changing(record.gpus):
            self._store.save(renewed)
        return renewed

    def _rebuild(self, claim: ClaimRef, assignments: Sequence[Assignment], catalog: Catalog) -> PreparedClaim:
        """The ledger is not asked: the claim was admitted once, and its pods may be running."""
        self._report_damage(claim.uid)
        record = self._plan(claim, assignments, catalog)
        with self._store.changing(record.gpus):
            self._store.save(record)
        log.info("state rebuilt")
        return record

    def _report_damage(self, uid: str) -> None:
        kept = self._store.set_aside(uid)
        found = f"damaged, and has been kept as {kept}" if kept.exists() else "missing"
        self._on_damage(f"The state file of claim {uid} was {found}")

    def _release_earlier_allocation(self, record: PreparedClaim) -> None:
        """After a forced delete a named claim can be allocated anew before its Unprepare has come."""
        if pids := live_processes(record):
            raise AliquotError(
                f"process {pids[0]} still runs on the claim's earlier allocation; waiting for it"
            )
        self._undo(record, receipt=True)

    def _undo(self, record: PreparedClaim, *, receipt: bool) -> None:
        self._outfitter.tear_down(record.claim.uid, _mps_grants(record))
        with self._store.changing(record.gpus):
            self._store.remove(record.claim.uid, clock.now(self._hardware.boot_id()) if receipt else None)


def live_processes(record: PreparedClaim) -> list[int]:
    return [pid for grant in record.grants for pid in processes.with_variable(grant.variable)]


def _mps_grants(record: PreparedClaim) -> list[str]:
    return [grant.id for grant in record.grants if grant.mps]
