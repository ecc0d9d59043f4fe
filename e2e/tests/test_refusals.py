"""A claim that can't be honoured fails alone, says why in its pod's events, and leaves nothing."""

import signal
import uuid

import pytest

from e2e.harness import DRIVER, NODE_NAME, builders, wait_for

pytestmark = pytest.mark.gpus("l4x2@580")

REFUSED = "FailedPrepareDynamicResources"
BAD_CONFIGS = {
    "mode": ({"computeMode": "turbo"}, ["computeMode", "turbo", "time-slicing", "sm-sharing"]),
    "misspelt": ({"memoryLimt": "4Gi"}, ["memoryLimt", "memoryLimit", "computeMode", "computePercent"]),
    "unit": ({"memoryLimit": "10GB"}, ["memoryLimit", "10GB", "10Gi"]),
    "percent": ({"computePercent": 150}, ["computePercent", "150", "1 to 100"]),
    "version": ({"apiVersion": "aliquot.dev/v9"}, ["aliquot.dev/v9", "aliquot.dev/v1alpha1"]),
}


@pytest.fixture
def neighbour(driver, ns):
    """A tenant with 16Gi of a 24 GB GPU. It must be unharmed, and the only one with anything on the node."""
    ns.wait_running(ns.launch("neighbour", "16Gi"))
    assert ns.fits("neighbour", 15000)
    files = tenant_files(driver)
    yield ns.allocation("neighbour")[0]["device"]
    assert ns.fits("neighbour", 15000)
    assert not ns.fits("neighbour", 17000)
    wait_for(lambda: tenant_files(driver) == files, "only the neighbour's files", explain=driver.leftovers)
    ns.clear()
    driver.wait_clean()


def tenant_files(driver):
    return [each for each in driver.leftovers() if not each.startswith("process")]


def launch_with_allocation(ns, name, *shares):
    """Play a scheduler that has erred: each share is a device's name and an amount of memory."""
    requests = {f"gpu{position}": share for position, share in enumerate(shares)}
    ns.create(
        builders.claim(name, *(builders.request(share[1], name=key) for key, share in requests.items()))
    )
    results = [
        {
            "request": request,
            "driver": DRIVER,
            "pool": NODE_NAME,
            "device": device,
            "shareID": str(uuid.uuid4()),
            "consumedCapacity": {"memory": memory, "shares": "1"},
        }
        for request, (device, memory) in requests.items()
    ]
    status = {"allocation": {"devices": {"results": results}}}
    ns.api.patch("ResourceClaim", f"{name}/status", {"status": status}, ns.name)
    ns.create(builders.pod(name, name))


def assert_refused(ns, pod, *words):
    message = ns.wait_event(pod, REFUSED, words[0])

    assert [word for word in words if word not in message] == [], message
    assert ns.get("Pod", pod)["status"]["phase"] == "Pending"


def test_a_bad_config_names_the_field_and_the_accepted_values(ns, neighbour):
    for pod, (config, _) in BAD_CONFIGS.items():
        ns.launch(pod, "1Gi", config=config)

    for pod, (_, words) in BAD_CONFIGS.items():
        assert_refused(ns, pod, *words)


def test_an_unknown_device_fails_the_whole_claim_and_lists_the_known_ones(driver, ns, neighbour):
    launch_with_allocation(ns, "lost", (neighbour, "2Gi"), ("gpu-0000-ff-00-0", "2Gi"))

    assert_refused(ns, "lost", "gpu-0000-ff-00-0", *(device["name"] for device in driver.devices()))


def test_an_overlap_names_the_holder_and_frees_the_claims_other_gpu(driver, ns, neighbour):
    [other] = {device["name"] for device in driver.devices()} - {neighbour}

    launch_with_allocation(ns, "late", (other, "16Gi"), (neighbour, "16Gi"))

    assert_refused(ns, "late", f"{ns.name}/neighbour", neighbour, "free", "16Gi")
    launch_with_allocation(ns, "next", (other, "20Gi"))
    ns.wait_running("next")
    ns.delete_pods("next")


def test_a_claim_replaced_while_the_kubelet_asks_for_it_is_refused(driver, ns, neighbour):
    driver.plugin.signal(signal.SIGSTOP)
    try:
        ns.launch("stale", "2Gi")
        old = ns.get("ResourceClaim", "stale")["metadata"]["uid"]
        # The kubelet records a claim just before it calls the plugin.
        checkpoint = driver.node.path("/var/lib/kubelet/dra_manager_state")
        wait_for(lambda: old in checkpoint.read_text(), "the kubelet to call", ignoring=(OSError,))
        ns.api.patch("ResourceClaim", "stale", {"metadata": {"finalizers": None}}, ns.name)
        ns.api.delete("ResourceClaim", "stale", ns.name)
        [new] = ns.create(builders.claim("stale", builders.request("2Gi")))
    finally:
        driver.plugin.signal(signal.SIGCONT)

    assert_refused(ns, "stale", old, new["metadata"]["uid"])


def test_a_placeholder_is_refused_with_the_attribute_that_mends_the_class(
    cluster, ns, neighbour, device_class
):
    careless = device_class("careless", f'device.driver == "{DRIVER}"')
    request = builders.request(device_class=careless, tolerations=[{"operator": "Exists"}])

    ns.create(builders.claim("misled", request), builders.pod("misled", "misled"))

    assert_refused(ns, "misled", "placeholder", "DeviceClass", "`type`")
