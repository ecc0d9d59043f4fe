"""The one image that the cluster starts with, built here because no registry is needed."""

import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

from e2e.harness import tools

# The name that the example manifests use, so that tests apply them unchanged.
BUSYBOX = "busybox:1.37"

_CONFIG = {
    "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
    "Cmd": ["sleep", "infinity"],
    # Process 1 ignores SIGTERM, and every deletion would sit out its grace period.
    "StopSignal": "SIGKILL",
}


def write_busybox(archive: Path) -> Path:
    """Write an image archive of Debian's static busybox."""
    layer = _layer(tools.node_programs() / "usr/bin/busybox")
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    digest = f"sha256:{hashlib.sha256(layer).hexdigest()}"
    image = {
        "os": "linux",
        "architecture": architecture,
        "config": _CONFIG,
        "rootfs": {"type": "layers", "diff_ids": [digest]},
    }
    index = [{"RepoTags": [BUSYBOX], "Config": "image.json", "Layers": ["layer.tar"]}]
    with tarfile.open(archive, "w") as tar:
        _add(tar, "layer.tar", layer)
        _add(tar, "image.json", json.dumps(image).encode())
        _add(tar, "manifest.json", json.dumps(index).encode())
    return archive


def _layer(busybox: Path) -> bytes:
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for folder in ("bin", "etc", "usr", "usr/bin"):
            _add(tar, folder, type=tarfile.DIRTYPE)
        _add(tar, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add(tar, "bin/busybox", busybox.read_bytes())
        for applet in sorted(applets):
            _add(tar, f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return buffer.getvalue()


def _add(tar: tarfile.TarFile, name: str, content: bytes = b"", **fields: object) -> None:
    entry = tarfile.TarInfo(name)
    for field, value in {"mode": 0o755, "size": len(content), **fields}.items():
        setattr(entry, field, value)
    tar.addfile(entry, io.BytesIO(content))
