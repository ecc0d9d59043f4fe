import time

import pytest

CONTEXT = 300
NOT_SUPPORTED = "Unable to get memory limit: Not Supported"


def cap(node, cgroup, *arguments):
    return node.info(*arguments, cgroup=cgroup)["free"] + CONTEXT


@pytest.mark.parametrize("backend", ["dmem", "misc"])
def test_a_hard_limit_counts_the_whole_cgroup_on_one_gpu(bench, backend):
    node = bench(cgroupBackend=backend)
    pod, other = node.cgroup("pod"), node.cgroup("pod2")
    assert node.limit(pod, 1024, 4096, node.uuid()) == (0, "")

    node.hold(1000, cgroup=pod)
    node.hold(1000, cgroup=other)

    assert node.read_limit(pod) == ["1024 MiB", "4096 MiB", "1300 MiB"]
    assert (cap(node, pod), node.info(cgroup=pod)["total"]) == (4096 - 1300, 4096)
    assert cap(node, pod, "--device", 1) > 20000
    assert node.sim.status()["gpus"][0]["cgroupLimits"] == {"/pod": ["1024", "4096"]}
    node.limit(pod, 0, "max")
    assert cap(node, pod) > 19000


@pytest.mark.parametrize(
    ("backend", "unset", "nested"), [("dmem", ["0 MiB", "max", "0 MiB"], 2048), ("misc", NOT_SUPPORTED, 4096)]
)
def test_the_backends_differ(bench, backend, unset, nested):
    node = bench(cgroupBackend=backend)
    pod, leaf = node.cgroup("pod"), node.cgroup("pod/leaf")
    assert (node.host.cgroup_root / "dmem.capacity").exists() == (backend == "dmem")
    assert node.read_limit(leaf) == unset

    node.limit(pod, 0, 2048)
    assert (cap(node, leaf), node.info(cgroup=leaf)["total"]) == (2048, 23034)

    node.limit(leaf, 0, 4096)
    assert cap(node, leaf) == nested


def test_refusals(bench):
    node = bench("a100-mig")
    pod = node.cgroup("pod")

    assert (
        node.limit(pod, 2, 1, 1)[0] == node.limit(pod, 0, 81921, 1)[0] == node.limit(pod, 0, "1G", 1)[0] == 2
    )
    assert node.limit(pod, 1, 1, 0)[0] == node.limit(node.host.cgroup_root, 1, 1, 1)[0] == 3
    assert node.limit(pod, 1, 1, 2)[0] == 6
    assert node.limit(pod / "absent", 1, 1, 1)[0] == 17


def test_nodes_where_a_limit_does_not_hold(bench):
    old, off = bench("l4x2@580"), bench(cgroupBackend="none")
    assert old.limit(old.cgroup("pod"), 1024, 1024)[0] == 2
    assert off.limit(off.cgroup("pod"), 1024, 1024)[0] == 3

    idle = bench(allGpus={"persistence": False})
    pod = idle.cgroup("idle")
    assert idle.limit(pod, 1024, 1024) == (0, "")
    assert cap(idle, pod) > 20000


def test_faults(bench):
    node = bench()
    pod = node.cgroup("pod")

    node.sim.cgroup_limits("reject")
    assert node.limit(pod, 1024, 1024) == (4, "Unable to set memory limit: Insufficient Permissions")
    node.sim.cgroup_limits("ignore")
    assert node.limit(pod, 1024, 1024) == (0, "")
    assert node.read_limit(pod)[1] == "max"

    node.sim.stale_limit(512)
    assert cap(node, pod) == 512

    node.sim.cgroup_limits("slow", 0.2)
    started = time.monotonic()
    assert node.limit(pod, 1024, 1024) == (0, "")
    assert time.monotonic() - started >= 0.2
    assert cap(node, pod) == 1024


@pytest.mark.parametrize("victim_connected", [True, False])
def test_eviction_needs_mps_and_an_asker_within_its_soft_limit(bench, victim_connected):
    node = bench()
    config = node.folder / "mps.toml"
    config.write_text('schema_version = "1.0"\nfeatures.context-share.default_socket = "off"\n')
    node.daemon("-p", 3, "-a", config)
    greedy, owner = node.cgroup("greedy"), node.cgroup("owner")
    node.limit(greedy, 4096, 22000)
    node.limit(owner, 8192, 16000)
    victim = node.hold(20000, cgroup=greedy, env=node.on_mps if victim_connected else {})

    assert node.alloc(7000, cgroup=owner) == 2
    assert node.alloc(9000, cgroup=owner, env=node.on_mps) == 2
    assert victim.poll() is None

    assert node.alloc(7000, cgroup=owner, env=node.on_mps) == (0 if victim_connected else 2)
    assert victim.wait() == 5 if victim_connected else victim.poll() is None


@pytest.mark.parametrize(("backend", "leaked"), [("dmem", 1024), ("misc", 0)])
def test_a_soft_limit_left_on_a_dead_container_leaks_under_dmem(bench, backend, leaked):
    node = bench(cgroupBackend=backend)
    pod = node.cgroup("pod")
    node.limit(pod, 1024, 2048)
    # The note that the shell makes of a container, here of one whose first process has gone.
    (node.sim.tree.root / "state/containers/1").write_text("99999999.1 /pod /pod\n")

    assert node.run(node.host.shell, "-c", ":", stdin="{}") == (0, "")

    gpu = node.sim.status()["gpus"][0]
    assert (gpu["leakedSoftLimitMiB"], gpu["cgroupLimits"], pod.exists()) == (leaked, {}, False)
