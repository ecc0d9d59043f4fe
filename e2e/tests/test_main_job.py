"""Pods get whole GPUs and limited fractions, and leave nothing behind, however Aliquot was installed."""

import shutil
import subprocess
import sys
import tomllib
import venv

import pytest

from e2e.harness import CDI_DIR, MPS_DIR, PLUGIN_DIR, REPOSITORY, tools

PROFILE = "h100x8@580"
FRACTIONS = ["first", "second", "third", "fourth"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def do_the_main_job(driver, ns):
    for pod in FRACTIONS:
        ns.wait_scheduled(ns.launch(pod, "24Gi"))
    ns.launch("whole")
    pods = [*FRACTIONS, "whole"]
    ns.wait_running(*pods)

    published = driver.devices()
    wanted = dict(zip(pods, [published[position] for position in (0, 0, 0, 1, 2)], strict=True))
    for pod, device in wanted.items():
        assert [result["device"] for result in ns.allocation(pod)] == [device["name"]]
        assert ns.gpus(pod) == [device["attributes"]["minor"]]
    for pod in FRACTIONS:
        assert ns.device_status(pod)[0]["enforcement"] == "mps"
        assert ns.fits(pod, 20000)
        assert not ns.fits(pod, 30000)
    assert ns.fits("whole", 70000)

    def count(prefix):
        return sum(each.startswith(str(prefix)) for each in driver.leftovers())

    assert count(CDI_DIR) == count(PLUGIN_DIR / "claims") == len(pods)
    assert count(MPS_DIR / "daemons") == len(FRACTIONS)
    assert count("process") >= len(FRACTIONS)

    ns.delete_pods(*pods)

    driver.wait_clean(timeout=15)


@pytest.mark.gpus(PROFILE)
def test_fractions_pack_are_limited_and_leave_nothing(driver, ns):
    do_the_main_job(driver, ns)


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def as_wheel(source):
    """Built from the source distribution, as a release is."""
    run(sys.executable, "-m", "build", source)
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email="]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "All")
    return f"git+{source.as_uri()}"


def declared_dependencies():
    """Only what Aliquot itself asks for, so that an import that it forgets to declare fails."""
    wanted = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = REPOSITORY / "constraints.txt"

    def fill(folder):
        run(*PIP, "install", "--no-compile", "--constraint", pins, "--target", folder, *wanted)

    return tools.cached("python-dependencies", [sys.version, pins.read_text(), *wanted], fill)


@pytest.fixture(scope="module", params=[as_wheel, as_git_url], ids=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The `aliquot` command in a new environment, made from a copy of the checkout that is then deleted."""
    scratch = tmp_path_factory.mktemp("install")
    source, environment = scratch / "source", scratch / "venv"
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", ".hypothesis", "__pycache__", "dist")
    shutil.copytree(REPOSITORY, source, ignore=unwanted)
    venv.create(environment, symlinks=True)
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(f"{declared_dependencies()}\n")
    run(*PIP, "--python", environment / "bin/python", "install", request.param(source))
    shutil.rmtree(source)
    return environment / "bin/aliquot"


def test_an_installed_copy_does_the_same(installed, driver, ns, monkeypatch):
    monkeypatch.chdir("/")

    driver.use(PROFILE, executable=installed)

    do_the_main_job(driver, ns)
