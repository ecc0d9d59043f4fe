"""Portions, from `aliquot claim` and from KAI's annotations, in running pods."""

import pytest

from e2e.harness import EXAMPLES, ApiError, builders, wait_for
from e2e.webhook import Webhook, annotated

L4, H100 = 0, 1


@pytest.fixture(scope="module")
def mixed(module_driver, tmp_path_factory):
    """An L4 and an H100, and the MiB that each has for tenants, by minor number."""
    profile = tmp_path_factory.mktemp("profile") / "mixed.yaml"
    profile.write_text("gpus: [{model: l4}, {model: h100}]")
    module_driver.use(str(profile), config={"burst": True})
    return {
        device["attributes"]["minor"]: mib(device["capacity"]["memory"]["value"])
        for device in module_driver.devices()
    }


def mib(quantity):
    return int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


def make_template(ns, name, *flags):
    """As a user would: `aliquot claim ... | kubectl apply -f -`."""
    printed = ns.cluster.run("aliquot", "claim", f"--name={name}", f"--namespace={ns.name}", *flags)
    ns.cluster.kubectl("apply", "-f", "-", stdin=printed.stdout)


def launch(ns, template, count=1):
    names = [f"{template}-{number}" for number in range(count)]
    ns.create(*(builders.pod(name, templates=[template]) for name in names))
    ns.wait_running(*names)
    return names


def held(ns, pod):
    """The pod's GPU and share, as the node reports them."""
    [status] = ns.device_status(*ns.claims_of(pod))
    return status["minor"], status["memoryMiB"]


def assert_no_room(ns, pod):
    ns.create(pod)
    ns.wait_event(pod["metadata"]["name"], "FailedScheduling", "cannot allocate all claims")


def assert_capped(ns, pod, limit, container=""):
    """A CUDA context takes 300 MiB of the limit."""
    assert ns.fits(pod, limit - 400, container)
    assert not ns.fits(pod, limit + 1, container)


def test_a_half_is_half_of_either_gpu_and_two_halves_fill_one(mixed, ns):
    make_template(ns, "half", "--portion=0.5")
    make_template(ns, "least", "--memory=1Gi")

    shares = {pod: held(ns, pod) for pod in launch(ns, "half", 4)}

    assert sorted(shares.values()) == [(L4, mixed[L4] // 2)] * 2 + [(H100, mixed[H100] // 2)] * 2
    for pod, (minor, share) in shares.items():
        assert ns.gpus(pod) == [minor]
        assert_capped(ns, pod, share)
    assert_no_room(ns, builders.pod("least", templates=["least"]))


def test_three_thirds_fit_and_a_portion_shares_a_gpu_with_a_size(mixed, ns):
    rest = mixed[H100] - mixed[H100] // 4
    make_template(ns, "third", "--portion=1/3")
    make_template(ns, "quarter", "--portion=25%")
    make_template(ns, "rest", f"--memory={rest}Mi")

    thirds = launch(ns, "third", 3)
    [quarter], [sized] = launch(ns, "quarter"), launch(ns, "rest")

    assert [held(ns, pod) for pod in thirds] == [(L4, mixed[L4] // 3)] * 3
    assert [held(ns, quarter), held(ns, sized)] == [(H100, mixed[H100] // 4), (H100, rest)]
    assert_no_room(ns, builders.pod("one-more", templates=["quarter"]))


def test_a_deployment_with_only_kais_annotations_runs_with_each_containers_share(mixed, cluster, driver, ns):
    with Webhook(cluster) as webhook:
        webhook.opt_in(ns).apply(EXAMPLES / "kai/half-gpu.yaml")
        ns.apply(EXAMPLES / "kai/per-container.yaml")
        [pod] = ns.wait_replicas("app=per-container", 1)
        ns.wait_running("half-gpu")

        claims = ns.get("Pod", pod)["status"]["resourceClaimStatuses"]
        reports = {each["name"]: ns.device_status(each["resourceClaimName"])[0] for each in claims}
        assert {name: (r["memoryMiB"], r["limitMiB"], r["computeMode"]) for name, r in reports.items()} == {
            "kai-warm-up": (2000, 2000, "time-slicing"),
            "kai-embedder": (3072, 3072, "sm-sharing"),
            "kai-server": (8192, 12288, "time-slicing"),
        }
        assert "ALIQUOT_GPU_MEMORY_MIB=2000\n" in ns.logs(pod, "warm-up")
        assert_capped(ns, pod, 3072, "embedder")
        assert_capped(ns, pod, 12288, "server")
        assert ns.gpus(pod, "logger") == []
        minor, share = held(ns, "half-gpu")
        assert share == mixed[minor] // 2

        cluster.kubectl("delete", "--namespace", ns.name, "-f", EXAMPLES / "kai", "--wait=false")
        wait_for(lambda: not cluster.api.list("ResourceClaim", ns.name), "the claims to go with their pods")
    driver.wait_clean()


@pytest.mark.parametrize("flavour", ["gates-off", "1.32"])
@pytest.mark.gpus("t4x1", config={"splits": [{"sizes": ["8Gi", "2Gi", "rest"]}]})
def test_in_the_fixed_layout_a_portion_takes_the_smallest_piece_that_suffices(flavour, cluster, driver, ns):
    pieces = sorted(mib(device["capacity"]["memory"]["value"]) for device in driver.devices())
    with Webhook(cluster) as webhook:
        webhook.opt_in(ns)
        make_template(ns, "quarter", "--portion=0.25")
        ns.create(builders.pod("quarter", templates=["quarter"]))
        ns.wait_scheduled("quarter")
        ns.create(annotated("tenth", {"gpu-fraction": "0.1"}))
        ns.wait_running("quarter", "tenth")

        assert_capped(ns, "tenth", pieces[0])
        assert_capped(ns, "quarter", pieces[1])
        with pytest.raises(ApiError, match=r"selectors\[0\]: '0.5' is not accepted"):
            ns.create(builders.claim("half-a-byte", builders.request("0.5")))
