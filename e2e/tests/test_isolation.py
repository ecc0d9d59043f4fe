"""Each tier and compute mode holds a pod to its share, and the watchdog catches what a tier can't."""

import contextlib
from types import SimpleNamespace

import pytest

from aliquot.model import quantity
from e2e.harness import builders
from e2e.tests import gpu_users
from e2e.tests.gpu_users import CONTEXT_MIB, MODES, SERVER_MIB, Holder, hold_all, info, launch, limit

OVER_LIMIT = "GpuMemoryOverLimit"
SHARE = 4096
USERS = {"sm-sharing": 1000, "second-user": 2000, "root": 0}
OWN_VARIABLES = {
    "CUDA_MPS_PIPE_DIRECTORY": "/nowhere",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=70G",
    "NVIDIA_GPU_MEMORY_REQUEST": "70000",
    "NVIDIA_GPU_MEMORY_LIMIT": "70000",
}
# A command's prefix, and what its processes allocate. The bad entry names a GPU that they can't see.
ESCAPES = {
    "three-processes": ("", [3000, 3000, 3000]),
    "no-environment": ("env -i", [6000]),
    "wrong-pipe": ("CUDA_MPS_PIPE_DIRECTORY=/nowhere", [6000]),
    "bad-entry": ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=70G,1=70G", [6000]),
}


def escapers(mode):
    return {escape: f"{escape}-{mode}" for escape in ESCAPES}


@pytest.fixture(scope="module", params=[("kernel", "615"), ("mps", "580")], ids=["kernel", "mps"])
def node(request, module_driver):
    """GPU 0 is full of neighbours. GPUs 1 and 2 have pods that try to escape, and GPU 3 a shared claim."""
    tier, branch = request.param
    with gpu_users.shared_namespace(module_driver, tier, f"a100x8@{branch}") as ns:
        first = next(each for each in module_driver.devices() if each["attributes"]["index"] == 0)
        capacity = quantity.to_mib(first["capacity"]["memory"]["value"])
        launch(ns, "time-slicing", "4Gi", 0, uid=3000)
        for pod, uid in USERS.items():
            percent = {"computePercent": 25} if pod == "second-user" else {}
            launch(ns, pod, "4Gi", 0, uid=uid, computeMode="sm-sharing", **percent)
        launch(ns, "neighbour", f"{capacity - 4 * SHARE}Mi", 0)
        for gpu, mode in enumerate(MODES, 1):
            # A kernel limit stops them all, so one pod can try each in turn.
            for pod in escapers(mode).values() if tier == "mps" else [f"escaper-{mode}"]:
                launch(ns, pod, "4Gi", gpu, env=OWN_VARIABLES, computeMode=mode)
        ns.create(gpu_users.claim("shared", "4Gi", 3), builders.pod("first", "shared"))
        ns.wait_running(*ns.pods())
        ns.create(builders.pod("second", "shared"))  # This one triggers no Prepare.
        ns.wait_running("second")
        yield SimpleNamespace(ns=ns, tier=tier, capacity=capacity, driver=module_driver, device=first)


def limit_in_force(node, claim, mode):
    (status,) = node.ns.device_status(claim)
    assert (status["enforcement"], status["computeMode"]) == (node.tier, mode)
    own_server = SERVER_MIB if (node.tier, mode) == ("mps", "time-slicing") else 0
    assert status["limitMiB"] == status["memoryMiB"] - own_server
    return status["limitMiB"]


def blamed(ns):
    return {event["involvedObject"]["name"] for event in ns.events(reason=OVER_LIMIT)}


@pytest.mark.parametrize("mode", MODES)
def test_a_share_ends_at_the_limit_in_its_status_and_the_neighbour_keeps_its_own(node, mode):
    ns, most = node.ns, limit_in_force(node, mode, mode) - CONTEXT_MIB

    assert not ns.fits(mode, most + 1)
    with Holder(ns, mode, most) as holder:
        assert holder.fits
        assert ns.fits("neighbour", limit_in_force(node, "neighbour", "time-slicing") - CONTEXT_MIB)
    assert node.device["attributes"]["enforcement"] == node.tier
    assert ns.device_status(mode)[0]["memoryMiB"] == SHARE
    assert info(ns, mode)["mps"] == ("none" if (node.tier, mode) == ("kernel", "time-slicing") else "client")


def test_shares_of_both_modes_and_any_user_fill_the_capacity_together(node):
    modes = dict.fromkeys(USERS, "sm-sharing") | dict.fromkeys(("time-slicing", "neighbour"), "time-slicing")
    limits = {pod: limit_in_force(node, pod, mode) for pod, mode in modes.items()}
    assert sum(node.ns.device_status(pod)[0]["memoryMiB"] for pod in modes) == node.capacity

    with contextlib.ExitStack() as stack:
        assert all(hold_all(stack, node.ns, *((pod, mib - CONTEXT_MIB) for pod, mib in limits.items())))
        gpu = gpu_users.simulated(node.driver)["gpus"][0]

    assert gpu["usableMiB"] - gpu["usedMiB"] < SERVER_MIB
    kinds = [process["kind"] for process in gpu["processes"]]
    assert (kinds.count("server"), kinds.count("client")) == ((1, 3) if node.tier == "kernel" else (3, 5))
    for pod, uid in USERS.items():
        assert node.ns.sh(pod, "id -u") == str(uid)
        assert limit(node.ns, pod) == SHARE


def test_a_compute_limit_is_in_force_for_its_claim_alone(node):
    def percent(pod):
        if node.tier == "mps":
            return float(node.ns.environment(pod).get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
        (share,) = (name for name in node.ns.environment(pod) if name.startswith("ALIQUOT_GPU_SHARE_"))
        namespace = f"n{share.rpartition('_')[2].lower()}"
        question = ("-p", "3", "namespace", "get", namespace, "gpu", "active-thread-percentage")
        return float(gpu_users.ask_mps(node.driver, f"v3-{node.device['name']}", *question))

    assert (percent("second-user"), percent("sm-sharing")) == (25, 100)
    assert node.ns.device_status("second-user")[0]["computePercent"] == 25
    assert limit_in_force(node, "second-user", "sm-sharing") == SHARE


@pytest.mark.parametrize("mode", MODES)
def test_the_kernel_stops_each_escape_and_on_mps_the_watchdog_reports_it(node, mode):
    ns, caught = node.ns, set()

    with contextlib.ExitStack() as lasting:
        for escape, (prefix, sizes) in ESCAPES.items():
            pod = escapers(mode)[escape] if node.tier == "mps" else f"escaper-{mode}"
            allowed = limit_in_force(node, pod, mode)
            with contextlib.ExitStack() as stack:
                fits = [stack.enter_context(Holder(ns, pod, mib, prefix=prefix)).fits for mib in sizes]
                # A private daemon holds the limit itself, and its pipe is where CUDA looks by default.
                if node.tier == "kernel" or (escape, mode) == ("no-environment", "time-slicing"):
                    assert fits == ([True, False, False] if len(sizes) > 1 else [False]), escape
                    continue
                assert all(fits), escape
                caught.add(pod)
                lasting.push(stack.pop_all())
        for pod in caught:
            assert f"over the limit of {allowed} MiB" in ns.wait_event(pod, OVER_LIMIT, f"{ns.name}/{pod}")

    assert {pod for pod in blamed(ns) if pod.endswith(f"-{mode}")} == caught


@pytest.mark.parametrize("mode", MODES)
def test_variables_in_the_pods_own_spec_do_not_raise_its_limit(node, mode):
    pod = escapers(mode)["wrong-pipe"] if node.tier == "mps" else f"escaper-{mode}"

    assert node.ns.environment(pod)["NVIDIA_GPU_MEMORY_LIMIT"] == "70000"
    assert limit(node.ns, pod) == limit_in_force(node, pod, mode)


def test_a_container_is_told_its_limit_whatever_cuda_reports_as_total(node):
    """The total that CUDA reports is the limit on one tier, and the card on the other."""
    total = int(info(node.ns, "time-slicing")["total"])
    variables = node.ns.environment("time-slicing")
    allowed = limit_in_force(node, "time-slicing", "time-slicing")

    assert total == (allowed if node.tier == "kernel" else 81920)
    assert int(variables["ALIQUOT_GPU_MEMORY_MIB"]) == allowed
    assert float(variables["ALIQUOT_GPU_FRACTION"]) == pytest.approx(allowed / 81920, abs=1e-4)


def test_two_pods_that_overrun_a_shared_claim_are_caught_by_a_single_sample(node):
    ns, driver = node.ns, node.driver
    allowed = limit_in_force(node, "shared", "time-slicing")
    driver.plugin.stop()
    driver.write_config({"sampleSeconds": 300})

    with contextlib.ExitStack() as stack:
        assert all(hold_all(stack, ns, ("first", 3000), ("second", 3000)))
        driver.start_plugin()
        messages = [ns.wait_event(pod, OVER_LIMIT) for pod in ("first", "second")]

    driver.write_config({"sampleSeconds": 1})
    driver.restart_plugin()
    for message in messages:
        assert f"claim {ns.name}/shared uses 6600 MiB" in message
        assert f"limit of {allowed} MiB" in message
    assert not blamed(ns) & {"neighbour", "time-slicing", *USERS}
    assert not ns.events(reason="GpuUseWithoutClaim")
    assert {"first", "second"} <= set(ns.pods())  # The default is to report.
