"""The shapes that a claim can take."""

import pytest

from e2e.harness import DRIVER, builders
from e2e.tests.nic_driver import NIC_DRIVER, running_nic_driver

pytestmark = pytest.mark.gpus("l4x2@580")


def test_each_container_gets_only_the_request_that_it_names(driver, ns):
    sizes = {"small": "2Gi", "large": "6Gi", "whole": ""}
    requests = [builders.request(size, name=name) for name, size in sizes.items()]
    containers = [builders.container(name, f"three/{name}") for name in sizes]
    ns.create(
        builders.claim("three", *requests),
        builders.pod("three", "three", containers=[*containers, builders.container("none")]),
    )
    ns.wait_running("three")

    seen = {name: ns.gpus("three", name) for name in [*sizes, "none"]}
    first, second = (device["attributes"]["minor"] for device in driver.devices())
    assert seen == {"small": [first], "large": [first], "whole": [second], "none": []}
    fits = {name: [ns.fits("three", mib, name) for mib in (1000, 5000, 20000)] for name in sizes}
    assert fits == {"small": [True, False, False], "large": [True, True, False], "whole": [True] * 3}


def test_config_for_a_request_reaches_the_subrequest_that_was_chosen(ns):
    choices = [
        {"name": name, **builders.request(size)["exactly"]}
        for name, size in (("big", "40Gi"), ("less", "5Gi"))
    ]
    config = [
        builders.gpu_config("gpu", computeMode="sm-sharing"),
        builders.gpu_config("gpu/less", computePercent=30),
        builders.gpu_config("gpu/big", computePercent=90),
    ]
    ns.create(
        builders.claim("either", {"name": "gpu", "firstAvailable": choices}, config=config),
        builders.pod("either", "either", containers=[builders.container("main", "either/gpu")]),
    )
    ns.wait_running("either")

    [status] = ns.device_status("either")
    assert (status["memoryMiB"], status["computeMode"]) == (5120, "sm-sharing")
    assert ns.environment("either")["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "30"
    assert not ns.fits("either", 5121)


def test_a_claim_overrides_its_class_field_by_field_but_cannot_loosen_it(ns, device_class):
    selector = f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].smSharing'
    half = device_class("half", selector, builders.gpu_config(computeMode="sm-sharing", computePercent=50))

    ns.launch("plain", "2Gi", device_class=half)
    ns.launch("tighter", "2Gi", device_class=half, config={"computePercent": 20})
    ns.launch("looser", "2Gi", device_class=half, config={"computePercent": 80})
    ns.wait_running("plain", "tighter")

    for pod, percent in (("plain", "50"), ("tighter", "20")):
        assert ns.device_status(pod)[0]["computeMode"] == "sm-sharing"
        assert ns.environment(pod)["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == percent
    assert "50 or less" in ns.wait_event("looser", "FailedPrepareDynamicResources", "DeviceClass")


def test_admin_access_takes_nothing_from_tenants_and_changes_nothing_for_them(driver, ns):
    ns.label({"resource.kubernetes.io/admin-access": "true"})
    first = builders.on_gpu(0)
    ns.wait_running(ns.launch("tenant", "12Gi", cel=first))

    request = builders.request("8Gi", device_class=DRIVER, cel=first, adminAccess=True)
    ns.create(builders.claim("admin", request), builders.pod("admin", "admin"))
    ns.wait_running("admin")
    ns.wait_running(ns.launch("later", "8Gi", cel=first))

    assert (
        ns.gpus("admin") == ns.gpus("tenant") == ns.gpus("later") == [ns.device_status("tenant")[0]["minor"]]
    )
    assert ns.fits("admin", 15000)
    ns.delete_pods("admin")
    assert ns.fits("tenant", 11000)
    assert not ns.fits("tenant", 13000)
    ns.clear()
    driver.wait_clean()


@pytest.fixture
def nic_class(cluster, driver, ns, device_class):
    with running_nic_driver(cluster):
        yield device_class("nic", f'device.driver == "{NIC_DRIVER}"')
        ns.clear()
    driver.wait_clean()


def test_another_drivers_devices_and_config_in_the_claim_are_left_to_it(ns, nic_class):
    requests = [builders.request(name="nic", device_class=nic_class), builders.request("4Gi")]
    theirs = {"opaque": {"driver": NIC_DRIVER, "parameters": {"kind": "NicConfig", "mtu": 9000}}}

    ns.create(builders.claim("both", *requests, config=[theirs]), builders.pod("both", "both"))
    ns.wait_running("both")

    assert [result["driver"] for result in ns.allocation("both")] == [NIC_DRIVER, DRIVER]
    assert ns.environment("both")["NIC"] == "nic-0"
    assert ns.fits("both", 3000)
    assert not ns.fits("both", 5000)
    assert [status["memoryMiB"] for status in ns.device_status("both")] == [4096]
