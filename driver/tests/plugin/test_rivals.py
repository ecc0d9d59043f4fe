"""A device plugin's tenants keep their GPUs while it, or the kubelet, restarts."""

from types import SimpleNamespace

import pytest

from aliquot.doctor.cluster import Cluster
from aliquot.kube.resources import Discovery, ResourceApi
from aliquot.plugin import cluster
from aliquot.publish.slices import Pool
from tests.plugin.running import Api, until

GPU = "nvidia.com/gpu"


def node(capacity, allocatable):
    counts = {"capacity": capacity, "allocatable": allocatable}
    status = {key: {"cpu": "8"} | ({GPU: count} if count else {}) for key, count in counts.items()}
    return {"metadata": {"name": "node", "uid": "node"}, "status": status}


@pytest.fixture
def rival(monkeypatch):
    """Sets the Node's counts at a moment, and gives the resource for which the plugin withholds GPUs."""
    api, clock = Api(), SimpleNamespace()
    api.put("nodes", node(None, None))
    monkeypatch.setattr(cluster, "time", clock)
    view = cluster.ClusterView(api, Discovery(api), Pool("node"), lambda: None)
    view.loops[0].start()
    until(lambda: view.node)

    def at(seconds, *counts):
        clock.monotonic = lambda: seconds
        api.put("nodes", node(*counts))
        until(lambda: (view.node["capacity"].get(GPU), view.node["allocatable"].get(GPU)) == counts)
        return view.rivals().device_plugin_resource

    yield at
    view.loops[0].stop(0)
    api.close()


@pytest.mark.parametrize(
    ("counts", "wanted"), [(("2", "2"), GPU), (("2", "0"), GPU), (("0", "0"), ""), ((None, None), "")]
)
def test_a_device_plugin_counts_until_the_kubelet_gives_it_up(rival, counts, wanted):
    doctor = Cluster(Api(), ResourceApi("v1", (1, 34, 3)), "gpu.aliquot.dev", None)

    assert rival(0, *counts) == doctor.rivals(node(*counts)).device_plugin_resource == wanted


def test_it_is_remembered_through_a_restart_of_the_kubelet(rival):
    rival(0, "2", "2")

    assert [rival(seconds, "0", "0") for seconds in (1, 299, 300)] == [GPU, GPU, ""]


def test_one_that_is_removed_is_waited_for_only_once(rival):
    assert [rival(0, "2", "2"), rival(299, "2", "0"), rival(300, "0", "0")] == [GPU, GPU, ""]


def test_one_whose_resource_is_taken_off_the_node_is_forgotten_at_once(rival):
    assert [rival(0, "2", "2"), rival(1, None, None), rival(2, "0", "0")] == [GPU, "", ""]
