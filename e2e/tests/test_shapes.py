"""Several GPUs or shares in one container get the right limit on each GPU, or are refused with the reason."""

import pytest

from e2e.harness import builders
from e2e.tests import gpu_users
from e2e.tests.gpu_users import REFUSED, claim, info, refusal_to_start

WHOLE = 81920 - 763
SHARING = {"computeMode": "sm-sharing"}


def request(name, memory, gpu, **fields):
    return builders.request(memory, name=name, cel=builders.on_gpu(gpu), **fields)


def one_claim(name, *requests, **config):
    return [builders.claim(name, *requests, config=[builders.gpu_config(**config)])]


def shapes(first, second, whole, **config):
    """The claims of each pod."""
    return {
        "two-gpus": one_claim("two-gpus", request("a", "2Gi", first), request("b", "6Gi", second), **config),
        "one-gpu": one_claim("one-gpu", request("a", "2Gi", first), request("b", "6Gi", first), **config),
        "two-claims": [claim("small", "2Gi", first, **config), claim("large", "6Gi", second, **config)],
        "two-claims-one-gpu": [claim("near", "2Gi", second, **config), claim("by", "6Gi", second, **config)],
        "beside-whole": [claim("whole", "", whole), claim("part", "2Gi", first, **config)],
        "count": one_claim("count", request("a", "2Gi", first, count=2), **config),
    }


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return gpu_users.mixed_profile(tmp_path_factory.mktemp("profile"))


def create(ns, pods):
    for name, claims in pods.items():
        names = [each["metadata"]["name"] for each in claims]
        ns.create(*claims, builders.pod(name, *names, restartPolicy="Never"))


def test_on_the_kernel_tier_each_gpu_has_the_sum_of_its_shares(profile, driver, ns):
    driver.use(profile)
    driver.sim("stale-limit", 1500)  # On the misc backend a new cgroup may have a dead one's limit.
    index = {each["attributes"]["uuid"]: each["attributes"]["index"] for each in driver.devices()}
    wanted = {
        "two-gpus": {0: 2048, 1: 6144},
        "one-gpu": {0: 8192},
        "two-claims": {0: 2048, 1: 6144},
        "two-claims-one-gpu": {1: 8192},
        "beside-whole": {0: 2048, 2: WHOLE},
        "count": {0: 4096},
    }

    create(ns, shapes(0, 1, 2))
    ns.wait_running(*wanted)

    for pod, limits in wanted.items():
        seen = [info(ns, pod, device=device) for device in range(len(ns.gpus(pod)))]
        assert {index[each["uuid"]]: int(each["free"]) + gpu_users.CONTEXT_MIB for each in seen} == limits
    for name in ("two-gpus", "one-gpu", "small", "large", "near", "by", "part", "count"):
        assert gpu_users.tier_of(ns, name) == "kernel"
    for pod in ("two-gpus", "two-claims"):
        shares = [
            value for name, value in ns.environment(pod).items() if name.startswith("ALIQUOT_GPU_SHARE_")
        ]
        assert {index[share.split(":")[0]]: int(share.split(":")[1]) for share in shares} == wanted[pod]
    assert ns.environment("two-gpus")["ALIQUOT_GPU_MEMORY_MIB"] == "2048"
    driver.sim("recover")


@pytest.mark.parametrize(
    ("tier", "first", "config"), [("mps", 4, {}), ("mps", 4, SHARING), ("kernel", 0, SHARING)]
)
def test_under_mps_a_container_has_one_share_and_is_told_so(profile, driver, ns, tier, first, config):
    driver.use(profile)
    pods = shapes(first, first + 1, first + 2, **config)
    apart = [builders.container(name, f"apart/{name}") for name in "ab"]

    create(ns, pods)
    ns.create(*one_claim("apart", request("a", "2Gi", first), request("b", "6Gi", first + 1), **config))
    ns.create(builders.pod("apart", "apart", containers=apart))

    ns.wait_event("count", REFUSED, "a process can use only one MPS pipe; use count: 1")
    for pod in pods.keys() - {"count"}:
        assert "Give each share its own container" in refusal_to_start(ns, pod)
    ns.wait_running("apart")
    statuses = sorted(ns.device_status("apart", 2), key=lambda status: status["memoryMiB"])
    for container, status in zip("ab", statuses, strict=True):
        assert status["enforcement"] == tier
        assert gpu_users.limit(ns, "apart", container=container) == status["limitMiB"]
