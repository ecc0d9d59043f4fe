"""What a container needs to use a GPU, as `nvidia-ctk cdi generate` lists it."""

import contextlib
import os
import re
import shutil
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import structlog

from aliquot.hardware.host import Host
from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Gpu, Inventory, MigInstance
from aliquot.system import commands, files
from aliquot.system.commands import CommandFailed

log = structlog.get_logger()

Edits = dict[str, list[Any]]
"""A CDI `containerEdits` object."""

MPS_CONTAINER_PIPE = "/tmp/nvidia-mps"
_TIMEOUT_SECONDS = 15
_RETRY_SECONDS = 300
_HOOK = "nvidia-cdi-hook"
_NO_DEVICE = "none"
_EDIT_KINDS = ("env", "deviceNodes", "mounts", "hooks", "additionalGids")
_OPERATOR_TOOLKIT = "/usr/local/nvidia/toolkit"


class Toolkit:
    def __init__(self, host: Host, bin_dir: Path, run_dir: Path) -> None:
        """`bin_dir` has the same path on the host, and allows programs to run."""
        self._host = host
        self._hook = bin_dir / _HOOK
        self._run_dir = run_dir
        self._mutex = threading.Lock()
        self._generated_for: tuple[object, ...] | None = None
        self._common: Edits = {}
        self._by_uuid: dict[str, Edits] = {}
        self._reduced_at: float | None = None
        """When the edits were made, if nvidia-ctk could then list no GPU."""

    def refresh(self, inventory: Inventory) -> None:
        """Generates again if the driver or the GPUs have changed, so that Prepare doesn't have to."""
        gpus = [gpu for gpu in inventory.gpus if gpu.name not in inventory.unreachable]
        uvm = self._host.driver.dev_root / "dev/nvidia-uvm"
        with self._mutex:
            key = (inventory.driver, [(g.uuid, g.minor, g.mig_enabled) for g in gpus])
            current = (*key, _device_numbers(uvm)) == self._generated_for and self._hook.exists()
            retry = self._reduced_at is not None and time.monotonic() >= self._reduced_at + _RETRY_SECONDS
            if not gpus or (current and not retry):
                return
            files.write_if_changed(self._hook, self.program(_HOOK).read_bytes(), mode=0o755)
            if not uvm.exists():
                self._create_device_nodes(uvm)
            numbers = _device_numbers(uvm)
            self._generate(gpus)
            self._generated_for = (*key, numbers)

    def serves(self, inventory: Inventory) -> bool:
        """Whether there are edits for this driver, even if the last refresh failed."""
        return self._generated_for is not None and self._generated_for[0] == inventory.driver

    def edits(self, inventory: Inventory, gpu: Gpu, mig: MigInstance | None) -> tuple[Edits, Edits]:
        """The edits that all GPUs have in common, and this one's own."""
        if not self.serves(inventory) or (gpu.uuid not in self._by_uuid and not mig):
            self.refresh(inventory)
        if mig:
            return self._common, {"deviceNodes": self._mig_nodes(gpu, mig)}
        if gpu.uuid not in self._by_uuid:
            raise AliquotError(
                f"nvidia-ctk lists no device for {gpu.name} ({gpu.uuid}); check it with nvidia-smi"
            )
        return self._common, self._by_uuid[gpu.uuid]

    def program(self, name: str) -> Path:
        folders = str(self._host.toolkit_dir or f"{os.environ.get('PATH', os.defpath)}:{_OPERATOR_TOOLKIT}")
        found = shutil.which(name, path=folders)
        if found is None:
            raise AliquotError(
                f"{name} is not in {folders}; install the NVIDIA Container Toolkit, or set --toolkit-dir"
            )
        return Path(found)

    def _ctk(self, *arguments: str) -> str:
        driver = self._host.driver
        roots = [f"--driver-root={driver.root}", f"--dev-root={driver.dev_root}"]
        argv = [str(self.program("nvidia-ctk")), *arguments, *roots]
        return commands.run(argv, driver.environment(self._run_dir), _TIMEOUT_SECONDS)

    def _create_device_nodes(self, uvm: Path) -> None:
        """CUDA makes these on first use, which a container can't do. A spec would silently lack them."""
        cause = "nvidia-ctk did not create it"
        try:
            self._ctk("system", "create-device-nodes", "--control-devices", "--load-kernel-modules")
        except CommandFailed as error:
            cause = str(error)
        if not uvm.exists():
            raise AliquotError(f"/dev/nvidia-uvm is missing; run `nvidia-modprobe -u -c 0` ({cause})")

    def _generate(self, gpus: list[Gpu]) -> None:
        try:
            spec = msgspec.json.decode(self._print_spec(gpus))
            common = self._adapt(spec["containerEdits"])
            listed = {device["name"]: self._adapt(device["containerEdits"]) for device in spec["devices"]}
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise AliquotError(
                "nvidia-ctk did not print a CDI spec in JSON; use release 1.17 or later"
            ) from error
        self._reduced_at = time.monotonic() if _NO_DEVICE in listed else None
        if _NO_DEVICE in listed:
            log.warning("nvidia-ctk lists no GPU; until it does, new containers get CUDA but not /dev/dri")
            listed = {gpu.uuid: {"deviceNodes": [self._node(gpu)]} for gpu in gpus}
        self._common, self._by_uuid = common, listed

    def _print_spec(self, gpus: list[Gpu]) -> str:
        """One lost GPU fails a run over all, and can fail the lookup of the others, which is by UUID."""
        options = ("--mode=nvml", "--format=json", "--device-name-strategy=uuid")
        generate = partial(self._ctk, "cdi", "generate", *options, f"--nvidia-cdi-hook-path={self._hook}")
        with contextlib.suppress(CommandFailed):
            return generate()
        uuids = [item.uuid for gpu in gpus for item in (gpu.mig_instances if gpu.mig_enabled else (gpu,))]
        try:
            return generate(*(f"--device-id={uuid}" for uuid in uuids))
        except CommandFailed:
            # An older release does not know this ID, and its complaint would hide the cause.
            with contextlib.suppress(CommandFailed):
                return generate(f"--device-id={_NO_DEVICE}")
            raise

    def _adapt(self, generated: Edits) -> Edits:
        """Gives host paths, and drops whatever would let a pod reach MPS or set its own limit."""
        edits = {kind: list(generated.get(kind) or ()) for kind in _EDIT_KINDS}
        edits["hooks"] = [
            hook for hook in edits["hooks"] if "apply-cuda-memory-limits" not in hook.get("args", ())
        ]
        edits["mounts"] = [
            mount
            for mount in edits["mounts"]
            if not Path(mount["containerPath"]).name.startswith(("nvidia-mps", "nvidia-cuda-mps-"))
        ]
        for entry in (*edits["mounts"], *edits["deviceNodes"]):
            if "hostPath" in entry:
                entry["hostPath"] = str(self._host.driver.on_host(Path(entry["hostPath"])))
        return {kind: entries for kind, entries in edits.items() if entries}

    def _node(self, gpu: Gpu) -> dict[str, Any]:
        driver, path = self._host.driver, f"dev/nvidia{gpu.minor}"
        return {"path": f"/{path}", "hostPath": str(driver.on_host(driver.dev_root / path))}

    def _mig_nodes(self, gpu: Gpu, mig: MigInstance) -> list[dict[str, Any]]:
        """Given by number, since the capability nodes need not exist on the host."""
        proc = self._host.driver_proc_root
        instance = proc / f"driver/nvidia/capabilities/gpu{gpu.minor}/mig/gi{mig.gpu_instance}"
        major = _number(proc / "devices", r"(\d+) nvidia-caps$")
        nodes = [self._node(gpu)]
        for folder in (instance, instance / f"ci{mig.compute_instance}"):
            minor = _number(folder / "access", r"DeviceFileMinor: (\d+)")
            path = f"/dev/nvidia-caps/nvidia-cap{minor}"
            nodes.append({"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o444})
        return nodes


def _number(path: Path, pattern: str) -> int:
    match = re.search(pattern, files.read_text(path), re.MULTILINE)
    if match is None:
        raise AliquotError(
            f"{path} does not give the MIG instance's device number; was the instance destroyed?"
        )
    return int(match[1])


def _device_numbers(uvm: Path) -> int | None:
    """nvidia-uvm gets a new major number each time that it is loaded."""
    try:
        return uvm.stat().st_rdev
    except OSError:
        return None
