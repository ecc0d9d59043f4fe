"""What NVML says of a GPU's health: the errors that it has raised, and the state that it is in."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from aliquot.hardware.nvml import Nvml, NvmlFailure, optional
from aliquot.model.gpu import Gpu

GPU_LOST = 15
XID_DOUBLE_BIT = 48

_DOUBLE_BIT_EVENT, _XID_EVENT = 2, 8
_TIMEOUT = 10
_UNCORRECTED, _VOLATILE = 1, 0
_RECOVERY_ACTION = 230
_EVENTS_AT_ONCE = 1000


class Condition(NamedTuple):
    recovery_action: int | None
    """0 if the GPU needs none. None on drivers that don't say."""
    remap_failed: bool
    remap_pending: bool
    uncorrected_errors: int
    """ECC errors since the last reset."""


def condition(nvml: Nvml, gpu: Gpu) -> Condition:
    return nvml.on_gpu(gpu, _condition)


def _condition(library: Any, handle: Any) -> Condition:
    fields: Any = optional(library, None, "nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION])
    *_, pending, failed = optional(library, (0, 0, 0, 0), "nvmlDeviceGetRemappedRows", handle)
    errors = optional(library, 0, "nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE)
    action = fields[0].value.uiVal if fields and fields[0].nvmlReturn == 0 else None
    return Condition(action, bool(failed), bool(pending), errors)


class Xids:
    """Each GPU has an event set of its own, since a lost one can't be asked which GPU it is."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._session = 0
        self._sets: dict[tuple[str, str], Any] = {}

    def take(self, gpu: Gpu) -> list[int]:
        """Those raised since the last call. The first call starts listening: NVML replays nothing."""
        if self._session != self._nvml.session:
            self._session, self._sets = self._nvml.session, {}
        key = (gpu.name, gpu.uuid)
        found: list[int] = []
        try:
            if key not in self._sets:
                self._sets[key] = self._nvml.on_gpu(gpu, _listen)
            elif self._sets[key] is not None:
                self._nvml.call(gpu.name, partial(_drain, self._sets[key], found))
        except NvmlFailure as error:
            # Polling reports a GPU that fails. After a mere timeout its events are still worth reading.
            if error.code is not None:
                self.forget(gpu)
        return found

    def forget(self, gpu: Gpu) -> None:
        """A reset may have ended its registration, so the next `take` makes a new one."""
        self._free(gpu.name, gpu.uuid)

    def close(self) -> None:
        """An event set would keep the driver from being unloaded."""
        for key in list(self._sets):
            self._free(*key)

    def _free(self, name: str, uuid: str) -> None:
        events = self._sets.pop((name, uuid), None)
        if events is not None and self._session == self._nvml.session:
            with contextlib.suppress(NvmlFailure):
                self._nvml.call(name, lambda library: library.nvmlEventSetFree(events))


def _listen(library: Any, handle: Any) -> Any:
    """None for a GPU that raises no events."""
    kinds = optional(library, 0, "nvmlDeviceGetSupportedEventTypes", handle) & (
        _XID_EVENT | _DOUBLE_BIT_EVENT
    )
    events = optional(library, None, "nvmlEventSetCreate") if kinds else None
    if events is None:
        return None
    registered = False
    try:
        registered = optional(library, False, "nvmlDeviceRegisterEvents", handle, kinds, events) is not False
    finally:
        if not registered:
            library.nvmlEventSetFree(events)
    return events if registered else None


def _drain(events: Any, found: list[int], library: Any) -> None:
    for _ in range(_EVENTS_AT_ONCE):
        try:
            event = library.nvmlEventSetWait_v2(events, 0)
        except library.NVMLError as error:
            if error.value == _TIMEOUT:
                return
            raise
        found.append(event.eventData if event.eventType == _XID_EVENT else XID_DOUBLE_BIT)
