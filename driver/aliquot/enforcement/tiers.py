"""Finds the strongest limit that each GPU can be held to, by trying it."""

import contextlib
import os
import time
from pathlib import Path

from aliquot.enforcement import mps_v2, mps_v3, programs
from aliquot.hardware.host import Host
from aliquot.model.device import Abilities, Enforcement
from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Driver, Gpu
from aliquot.system import commands, files

MULTI_USER_BRANCH = 555
CGROUP_LIMITS_BRANCH = 615
_VOLTA = (7, 0)
_PROBE_MIB = 1024
_PROBE_SECONDS = 10
_RETRY_SECONDS = 300


class Prober:
    """Remembers what it found. Anything short of the kernel tier is tried again now and then."""

    def __init__(self, host: Host, run_dir: Path) -> None:
        self._host = host
        self._run_dir = run_dir
        self._found: dict[str, tuple[object, Abilities, float]] = {}

    def abilities(self, driver: Driver, gpu: Gpu) -> Abilities:
        key = (
            driver,
            gpu.uuid,
            gpu.persistence_mode,
            gpu.default_compute_mode,
            gpu.mig_enabled,
            gpu.total_mib,
        )
        known_key, found, expiry = self._found.get(gpu.name, (None, None, 0.0))
        if found is None or key != known_key or time.monotonic() > expiry:
            found = self._probe(driver, gpu)
            lasts = float("inf") if found.enforcement is Enforcement.KERNEL else _RETRY_SECONDS
            self._found[gpu.name] = (key, found, time.monotonic() + lasts)
        return found

    def _probe(self, driver: Driver, gpu: Gpu) -> Abilities:
        if gpu.mig_enabled:
            return Abilities(Enforcement.HARDWARE, "it is in MIG mode")
        if not gpu.total_mib:
            return Abilities(Enforcement.NONE, "the driver does not say how much memory it has")
        if not gpu.default_compute_mode:
            remedy = f"nvidia-smi -i {gpu.uuid} -c DEFAULT"
            return Abilities(Enforcement.NONE, f"its compute mode is not DEFAULT; run `{remedy}`")
        try:
            backend = self._try_cgroup_limit(driver, gpu)
        except AliquotError as error:
            return self._without_kernel(driver, gpu, str(error), cgroup_limits=False)
        v3 = self._has_v3()
        return Abilities(
            Enforcement.KERNEL,
            f"a cgroup limit ({backend}) was set and read back",
            sm_sharing=v3,
            burst=v3,
            cgroup_limits=True,
            soft_limits_leak=backend == "dmem",
            fallback=self._without_kernel(
                driver, gpu, "the config says `enforcement: mps`", cgroup_limits=True
            ),
        )

    def _without_kernel(self, driver: Driver, gpu: Gpu, reason: str, *, cgroup_limits: bool) -> Abilities:
        if gpu.compute_capability < _VOLTA:
            return Abilities(Enforcement.NONE, f"{reason}; and MPS limits need a Volta GPU or later")
        try:
            for name in (mps_v2.PROGRAM, "nvidia-cuda-mps-server"):
                self._host.driver.program(name)
        except AliquotError as error:
            return Abilities(Enforcement.NONE, f"{reason}; and {error}", cgroup_limits=cgroup_limits)
        shared = driver.branch >= MULTI_USER_BRANCH
        return Abilities(Enforcement.MPS, reason, sm_sharing=shared, cgroup_limits=cgroup_limits)

    def _has_v3(self) -> bool:
        try:
            return mps_v3.available(*programs.find(self._host, self._run_dir, mps_v2.PROGRAM))
        except AliquotError:
            return False

    def _try_cgroup_limit(self, driver: Driver, gpu: Gpu) -> str:
        """The driver's backend, dmem or misc. Raises with the reason if limits don't work."""
        root = self._host.cgroup_root
        if driver.branch < CGROUP_LIMITS_BRANCH:
            raise AliquotError(f"driver {driver.version} has no cgroup limits, which came with r615")
        if not (root / "cgroup.controllers").exists():
            raise AliquotError(f"{root} is not cgroup v2; boot with systemd.unified_cgroup_hierarchy=1")
        backend = "dmem" if "nvidia/" in files.read_text(root / "dmem.capacity") else "misc"
        if backend not in files.read_text(root / "cgroup.subtree_control").split():
            raise AliquotError(f"the {backend} controller is not enabled in {root}/cgroup.subtree_control")
        if not gpu.persistence_mode:
            raise AliquotError("persistence mode is off, so limits could vanish; run nvidia-persistenced")
        try:
            self._set_and_read(root / f"aliquot-probe-{os.urandom(4).hex()}", gpu)
        except (OSError, AliquotError) as error:
            raise AliquotError(f"a trial cgroup limit failed ({error})") from error
        return backend

    def _set_and_read(self, cgroup: Path, gpu: Gpu) -> None:
        """Uses the very program that the hook will, and expects the same words of it."""
        smi = programs.find(self._host, self._run_dir, "nvidia-smi")

        def limits(*arguments: str) -> str:
            argv = [str(smi.path), "memory-limits", *arguments, "-n", str(cgroup), "-i", gpu.uuid]
            return commands.run(argv, smi.env, _PROBE_SECONDS)

        cgroup.mkdir()
        try:
            limits("--set", "--soft-limit", "0", "--hard-limit", str(_PROBE_MIB))
            reply = limits("--get")
        finally:
            # On misc, a later cgroup could inherit what is left here.
            with contextlib.suppress(AliquotError):
                limits("--set", "--soft-limit", "0", "--hard-limit", "max")
            with contextlib.suppress(OSError):
                cgroup.rmdir()
        if f"soft limit: 0 MiB hard limit: {_PROBE_MIB} MiB" not in " ".join(reply.split()):
            raise AliquotError("it did not read back")
