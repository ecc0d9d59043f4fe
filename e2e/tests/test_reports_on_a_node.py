"""`aliquot top` and `why` with the real plugin and kubelet."""

import json

import pytest

from e2e.harness import NODE_NAME, builders, wait_for
from e2e.harness.driver import HTTP_PORT

pytestmark = pytest.mark.gpus("l4x2@580")

CONTEXT_MIB = 300


def report(cluster, *arguments):
    return json.loads(cluster.run("aliquot", *arguments, "-o", "json").stdout)


def stand_in_for_the_plugins_pod(ns):
    """Here the plugin is a process on the node, so a pod on the host's network has its address."""
    labels = {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": "plugin"}
    main = builders.container(ports=[{"name": "http", "containerPort": HTTP_PORT}])
    pod = builders.pod("plugin", hostNetwork=True, containers=[main])
    pod["metadata"]["labels"] = labels
    daemons = builders.deployment(pod) | {"kind": "DaemonSet"}
    del daemons["spec"]["replicas"]
    ns.create(daemons)
    ns.wait_replicas("app=plugin", 1)


def test_top_adds_what_the_plugin_measures_where_it_can_reach_it(cluster, ns):
    ns.wait_running(ns.launch("tenant", "8Gi"))
    ns.hold("tenant", 2048)

    def figures(*flags):
        [tenant] = report(cluster, "top", *flags)["nodes"][0]["gpus"][0]["tenants"]
        return tenant["reservedMiB"], tenant["usedMiB"]

    assert figures() == (8192, None)
    stand_in_for_the_plugins_pod(ns)
    wait_for(lambda: figures() == (8192, 2048 + CONTEXT_MIB), "usage by the pod proxy", explain=figures)
    ns.clear()
    assert report(cluster, "top", "--usage-url", cluster.node.url(HTTP_PORT))["notes"] == []


def test_why_tells_a_refused_prepare_from_a_running_pod(cluster, ns):
    ns.launch("refused", "2Gi", config={"computeMode": "turbo"})
    ns.wait_running(ns.launch("fine", "2Gi"))
    ns.wait_event("refused", "FailedPrepareDynamicResources")

    [node] = report(cluster, "why", f"{ns.name}/refused")["nodes"]

    assert (node["name"], node["verdict"]) == (NODE_NAME, "refused")
    assert "turbo" in node["reasons"][0]
    assert report(cluster, "why", f"{ns.name}/fine")["state"] == "scheduled"


@pytest.mark.parametrize("flavour", ["gates-off", "1.32"])
def test_why_and_top_read_servers_with_no_alpha_gates(cluster, driver, ns):
    driver.sim("lose", "1")
    wait_for(lambda: len(driver.devices()) == 1, "the GPU to be withdrawn")
    ns.wait_scheduled(ns.launch("first"))
    ns.wait_event(ns.launch("second"), "FailedScheduling", "cannot allocate")

    [node] = report(cluster, "why", f"{ns.name}/second")["nodes"]
    working, lost = report(cluster, "top")["nodes"][0]["gpus"]

    assert (node["verdict"], node["picture"], node["reasons"][0]) == ("full", "[█x]", "no GPU free, 1 needed")
    assert [each["pods"] for each in working["tenants"]] == [["first"]]
    assert node["reasons"][1] == f"{lost['name']} is unhealthy: {lost['fault']}"
