"""The harness's own promises: turns, the tool cache, and cleaning up after itself."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from e2e.harness import REPOSITORY, tools, turns, wait_for


def test_turns_are_served_in_order_of_arrival(tmp_path, capsys):
    served = []

    def claimant(name):
        with turns.take_turn(name, tmp_path):
            served.append(name)

    with ThreadPoolExecutor(5) as pool, turns.take_turn("the first", tmp_path):
        for position, name in enumerate("abcde", start=2):
            pool.submit(claimant, name)
            wait_for(lambda count=position: len(list(tmp_path.glob("*.ticket"))) == count, "a ticket")
        wait_for(lambda: "waiting for the first" in capsys.readouterr().err, "the notice")
        assert served == []

    assert served == list("abcde")


def test_an_interrupted_fetch_starts_again_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIQUOT_E2E_CACHE", str(tmp_path))
    fills = []

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tools.cached("tool", ["1"], interrupted)
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: tools.cached("tool", ["1"], fills.append), range(4)))

    assert list(folders) == fills
    assert not (fills[0] / "half").exists()


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 skipped"), ("true", "1 error")])
def test_a_host_that_cannot_run_the_cluster_is_told_why_and_fails_in_ci(ci, outcome):
    as_user = "import os, sys, pytest; os.geteuid = lambda: 1000; pytest.main(sys.argv[1:])"
    command = [sys.executable, "-c", as_user, "-q", "e2e/tests/test_cluster.py", "-k", "default"]

    done = subprocess.run(
        command, cwd=REPOSITORY, env={**os.environ, "CI": ci}, capture_output=True, text=True
    )

    assert outcome in done.stdout
    assert "the test cluster needs" in done.stdout


@pytest.mark.timeout(1800)  # includes the wait for a turn
def test_a_cluster_ends_when_its_owner_is_killed(no_cluster):
    script = (
        "from e2e.harness import *; c = Cluster.start(); print(c.folder, c.components['etcd'].pid); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", script], cwd=REPOSITORY, text=True, **pipes) as owner:
        folder, etcd = owner.stdout.readline().split()
        cgroups = list(Path("/sys/fs/cgroup").rglob(Path(folder).name))
        assert cgroups

        owner.kill()

    left = [Path("/proc", etcd), Path(folder), *cgroups]
    wait_for(lambda: not any(path.exists() for path in left), "the cluster to go")
