"""A limit that is rejected, ignored or slow, or a dead daemon, never lets a container run uncapped."""

from functools import partial

import pytest

from e2e.harness import MPS_DIR, HarnessError, builders, wait_for
from e2e.tests import gpu_users
from e2e.tests.gpu_users import REFUSED, Holder, claim, limit, outcome, refusal_to_start, tier_of

KERNEL, MPS = 0, 4
OUT_OF_MEMORY = 2


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return gpu_users.mixed_profile(tmp_path_factory.mktemp("profile"))


@pytest.fixture
def node(profile, driver, ns):
    driver.use(profile)
    yield driver
    driver.sim("recover")


def grabber(ns, name, of_claim, then="exit"):
    """Its first instruction asks for more than its 4 GiB."""
    container = builders.container("main", of_claim, command=["sh", "-c", f"gpu-alloc 6000; {then}"])
    ns.create(builders.pod(name, of_claim, containers=[container], restartPolicy="Never"))
    return name


def keep_prepared(ns, name, gpu, **config):
    """Further pods on this claim meet nothing but the hook."""
    ns.create(claim(name, "4Gi", gpu, **config), builders.pod(name, name))
    return name


def test_a_container_does_not_start_until_its_cgroup_limit_has_been_read_back(node, ns):
    ns.wait_running(keep_prepared(ns, "share", KERNEL))
    assert tier_of(ns, "share") == "kernel"

    node.sim("cgroup-limits", "slow", "--seconds", 22)
    grabber(ns, "too-slow", "share")
    wait_for(lambda: ["sleep", "22.000000"] in node.node.processes().values(), "the slow command")
    node.sim("cgroup-limits", "reject")
    assert "cannot set the GPU memory limit" in refusal_to_start(ns, grabber(ns, "rejected", "share"))
    node.sim("cgroup-limits", "ignore")
    assert "cannot read the limit back" in refusal_to_start(ns, grabber(ns, "ignored", "share"))
    node.sim("stale-limit", 70000)
    assert "4096 MiB did not read back" in refusal_to_start(ns, grabber(ns, "ignored-and-stale", "share"))
    node.sim("cgroup-limits", "slow", "--seconds", 1)
    assert outcome(ns, grabber(ns, "slow", "share"))["exitCode"] == OUT_OF_MEMORY
    node.sim("drop-controller")
    assert "lacks the misc controller" in refusal_to_start(ns, grabber(ns, "uncharged", "share"))
    assert "timeout" in refusal_to_start(ns, "too-slow")


@pytest.mark.parametrize("fault", [["reject"], ["ignore"], ["slow", "--seconds", 6]], ids=lambda f: f[0])
def test_prepare_fails_until_mps_has_taken_the_limit(node, ns, fault):
    node.sim("mps-limits", *fault)
    ns.create(claim("private", "4Gi", MPS))
    ns.create(claim("namespace", "4Gi", KERNEL, computeMode="sm-sharing", computePercent=25))
    tiers = {"private": "mps", "namespace": "kernel"}
    for name in tiers:
        grabber(ns, name, name, then="echo exit $?; exec sleep 600")

    for pod in tiers:
        ns.wait_event(pod, REFUSED, "MPS can't limit")
        assert ns.get("Pod", pod)["status"]["phase"] == "Pending"
        assert not ns.get("ResourceClaim", pod)["status"].get("devices")
    node.sim("mps-limits", "slow", "--seconds", 1)

    for pod, tier in tiers.items():
        ns.wait_running(pod)
        wait_for(lambda pod=pod: "exit" in ns.logs(pod), "the first allocation")
        assert f"exit {OUT_OF_MEMORY}" in ns.logs(pod)
        assert tier_of(ns, pod) == tier


def test_no_container_starts_on_a_dead_daemon_and_a_new_one_limits_the_old_containers(node, ns):
    tiers = {
        keep_prepared(ns, "private", MPS): "mps",
        keep_prepared(ns, "shared", MPS + 1, computeMode="sm-sharing"): "mps",
        keep_prepared(ns, "namespace", KERNEL, computeMode="sm-sharing"): "kernel",
    }
    ns.wait_running(*tiers)
    assert {name: tier_of(ns, name) for name in tiers} == tiers
    before = {name: limit(ns, name) for name in tiers}

    def is_served_again(name):
        return gpu_users.info(ns, name)["mps"] == "client" and limit(ns, name) == before[name]

    node.mps.stop()
    node.sim("kill-mps")
    wait_for(
        lambda: not any(ns.get("ResourceClaim", name)["status"].get("devices") for name in tiers),
        "the statuses to drop their limits",
    )
    ns.create(claim("new", "4Gi", MPS + 2))
    for pod in [grabber(ns, f"{name}-late", name) for name in tiers]:
        assert "its MPS daemon does not answer" in refusal_to_start(ns, pod)
    ns.wait_event(grabber(ns, "new", "new"), REFUSED, "`aliquot mps` is not running")

    node.sim("mps-limits", "ignore")
    node.start_mps()
    wait_for(lambda: "reads back as none" in node.mps.output(), "the daemon to fail its check")
    assert "aliquot: claim" in refusal_to_start(ns, grabber(ns, "unlimited", "private"))

    node.sim("recover")
    for name in tiers:
        wait_for(partial(is_served_again, name), f"a daemon for {name}", ignoring=(HarnessError,))
    assert before == {"private": 4064, "shared": 4096, "namespace": 4096}
    assert {name: tier_of(ns, name) for name in tiers} == tiers


def test_teardown_ends_a_leftover_clients_work_before_its_server_and_spares_the_neighbours(node, ns):
    shares = {
        "private": (MPS, {}),
        "shared": (MPS, {"computeMode": "sm-sharing"}),
        "namespace": (KERNEL, {"computeMode": "sm-sharing"}),
    }
    for name, (gpu, config) in shares.items():
        gpu_users.launch(ns, name, "4Gi", gpu, **config)
        gpu_users.launch(ns, f"beside-{name}", "4Gi", gpu, **config)
    ns.wait_running(*ns.pods())
    assert [tier_of(ns, name) for name in shares] == ["mps", "mps", "kernel"]
    neighbours = [Holder(ns, f"beside-{name}", 1000) for name in shares]
    program = f"{gpu_users.simulated(node)['directory']}/driver-root/usr/bin/gpu-alloc"
    leftovers = []
    for name in shares:  # Processes that outlive their pod, as one stuck in the driver does.
        (variable,) = (each for each in ns.environment(name) if each.startswith("ALIQUOT_GPU_SHARE_"))
        grant, device = variable.rpartition("_")[2].lower(), ns.allocation(name)[0]["device"]
        pipes = {"private": f"c-{grant}/pipe", "shared": f"v2-{device}/pipe"}
        pipe = MPS_DIR / "daemons" / pipes.get(name, f"v3-{device}/pipe/gpu/n{grant}")
        env = {variable: "", "CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
        leftovers.append(node.node.spawn(f"leftover-{name}", program, 500, "--hold", env=env))
    wait_for(lambda: all("holding" in each.output() for each in leftovers), "the leftovers to allocate")

    ns.delete_pods(*shares)

    wait_for(lambda: not any(each.running for each in leftovers), "the leftovers to end")
    for each in leftovers:
        assert "CUDA_ERROR_MPS_CLIENT_TERMINATED" in each.output()
    for each in neighbours:
        assert each.fits
        assert "CUDA_ERROR" not in each.said()
    ns.clear()
    node.wait_clean()
