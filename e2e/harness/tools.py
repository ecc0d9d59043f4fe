"""Programs that the tests need, fetched on first use into a cache outside the checkout.

Nothing is installed on the machine: conda-forge packages get a prefix of their own, and Debian
packages are only unpacked.
"""

import asyncio
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from e2e.harness.errors import HarnessError, UnsupportedHostError

DEBIAN_13 = "trixie"
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def cache_dir() -> Path:
    """Where fetched programs are kept."""
    if chosen := os.environ.get("ALIQUOT_E2E_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aliquot-e2e"


def cached(name: str, key: Sequence[str], fill: Callable[[Path], object]) -> Path:
    """Return a folder that `fill` has filled, calling it only once for each name and key.

    Other processes wait for a fill in progress, and an interrupted one starts again from nothing.
    """
    digest = hashlib.sha256("\0".join([platform.machine(), *key]).encode()).hexdigest()[:10]
    folder = cache_dir() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)}-{digest}"
    # Filled in place, not renamed, because conda writes the prefix into its files.
    complete = folder / ".complete"
    if complete.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Preparing {name} in {folder} (once)", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def conda(*specs: str) -> Path:
    """Return a prefix that holds these conda-forge packages, as in `conda("runc") / "bin/runc"`."""
    return cached(specs[0], specs, lambda prefix: asyncio.run(_conda_install(specs, prefix)))


def debian(*packages: str, suite: str = DEBIAN_13) -> Path:
    """Return a folder with these Debian packages, but not their dependencies, unpacked in it."""
    return cached(packages[0], [suite, *packages], lambda root: _unpack(packages, suite, root))


def debian_mirror() -> str:
    """The Debian archive that this machine's apt uses, unless ALIQUOT_DEBIAN_MIRROR names one."""
    if chosen := os.environ.get("ALIQUOT_DEBIAN_MIRROR"):
        return chosen
    listing = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for uri in listing.split():
        if uri.rstrip("/").endswith(("/debian", "/debian.list")):
            return uri.rstrip("/")
    raise UnsupportedHostError(
        "apt has no Debian archive among its sources: set ALIQUOT_DEBIAN_MIRROR to a mirror's URL"
    )


def kubernetes(version: str) -> Path:
    """The folder with that release's API server, scheduler, controllers, kubelet and kubectl."""
    return conda(f"kubernetes-server=={version}", f"kubernetes-client=={version}", "runc") / "bin"


def node_programs() -> Path:
    """The root of etcd, busybox, the CNI plugins and a containerd that knows CDI."""
    return debian("containerd", "containernetworking-plugins", "etcd-server", "busybox-static")


async def _conda_install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    downloads = cache_dir() / "rattler"
    records = await rattler.solve(
        [os.environ.get("ALIQUOT_CONDA_CHANNEL", "conda-forge")],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def _unpack(packages: Sequence[str], suite: str, root: Path) -> None:
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb") and DEBIAN_KEYRING.exists()):
        raise UnsupportedHostError(
            "fetching Debian packages needs apt-get, dpkg-deb and the debian-archive-keyring package"
        )
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "lists/partial").mkdir(parents=True)
        (work / "sources.list").write_text(
            f"deb [signed-by={DEBIAN_KEYRING}] {debian_mirror()} {suite} main contrib non-free\n"
        )
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": os.devnull,
            "Dir::Cache": work,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "APT::Sandbox::User": "root",
            "APT::Update::Error-Mode": "any",
        }
        apt = ["apt-get", *(f"--option={name}={value}" for name, value in settings.items())]
        _run(*apt, "update")
        _run(*apt, "download", "--", *packages, cwd=work)
        for package in work.glob("*.deb"):
            _run("dpkg-deb", "--extract", str(package), str(root))


def _run(*command: str, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HarnessError(f"{command[0]} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout
