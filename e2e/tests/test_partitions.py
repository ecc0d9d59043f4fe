"""Partitions, reservations and packing on the real scheduler, with nodes that have no kubelet."""

import random
import re

import pytest
import yaml

from e2e import fleet
from e2e.harness import EXAMPLES, REPOSITORY, builders, verdicts, wait_for

pytestmark = [pytest.mark.flavour("control-plane"), pytest.mark.usefixtures("stage")]

SHARE = None
PAIRS = {
    "a100x8": [[0, 1], [2, 3], [4, 5], [6, 7]],
    "p16x16": [[0, 3], [1, 2], [4, 7], [5, 6], [8, 11], [9, 10], [12, 15], [13, 14]],
}


@pytest.fixture
def stage(cluster):
    with fleet.stage(cluster):
        yield


def partitions(profile, size):
    count = 2 * len(PAIRS[profile])
    return (
        PAIRS[profile]
        if size == 2
        else [list(range(at, at + size)) for at in range(0, count - size + 1, size)]
    )


def gpus_of(ns, pod, profile="a100x8"):
    ns.wait_scheduled(pod)
    [claim] = ns.claims_of(pod)
    return fleet.held_gpus(ns.api, claim, ns.name, profile)


def scheduler_errors(cluster):
    found = re.findall(
        r'^scheduler_schedule_attempts_total{.*result="error"} (\d+)', cluster.scheduler_get("/metrics"), re.M
    )
    return sum(map(int, found))


def test_churn_allocates_only_listed_partitions_and_no_attempt_times_out(cluster, ns):
    profiles = {"a": "a100x8", "b": "p16x16", "c": "p16x16"}
    for name, profile in profiles.items():
        fleet.add_node(ns.api, fleet.node(name), profile)
    chance, running, refused, errors = random.Random(7), {}, set(), scheduler_errors(cluster)
    sizes = [16, 8, 4, 2, 1, SHARE]

    for step, size in enumerate(sizes + chance.choices(sizes, k=100)):
        name = f"job-{step}"
        ns.create(
            fleet.claim(name, mib=chance.choice([4096, 30000]))
            if size is SHARE
            else fleet.claim(name, gpus=size)
        )
        pod = fleet.try_pod(ns.api, fleet.pod(name, name), ns.name)
        opening = step < len(sizes)
        if node := ns.wait_scheduled(name) if opening else pod["spec"].get("nodeName"):
            running[name] = node
            held = fleet.held_gpus(ns.api, name, ns.name, profiles[node])
            assert held in partitions(profiles[node], size or 1)
        else:
            assert verdicts.refusal(pod).startswith("0/3 nodes are available: 3 cannot allocate all claims.")
            refused.add(size)
            fleet.remove_pods(ns.api, ns.name, name)
        # Now and then a node drains, or a 16 would never fit again.
        drained = chance.choice("abc") if chance.random() < 0.1 else ""
        ending = [each for each, where in running.items() if where == drained or chance.random() < 0.03]
        fleet.remove_pods(ns.api, ns.name, *ending)
        running = {each: where for each, where in running.items() if each not in ending}

    assert refused >= {8, 16}
    assert not [each for each in ns.events(reason="FailedScheduling") if "timed out" in each["message"]]
    assert scheduler_errors(cluster) == errors


def test_the_examples_get_whole_partitions_beside_a_share(ns):
    fleet.add_node(ns.api, fleet.node("a"), "p16x16")
    ns.apply(EXAMPLES / "fraction.yaml")
    given = [gpus_of(ns, "fraction", "p16x16")]
    for size in (2, 4, 8):
        ns.apply(EXAMPLES / f"partition-{size}.yaml")
        given.append(gpus_of(ns, f"partition-{size}", "p16x16"))

    assert given == [[0], [1, 2], [4, 5, 6, 7], list(range(8, 16))]


def test_a_reserved_partition_outlasts_its_jobs_and_the_loss_of_a_holder(ns):
    fleet.add_node(ns.api, fleet.node("a"), "a100x8")

    def holders():
        return [each["name"] for each in ns.get("ResourceClaim", "reserved")["status"].get("reservedFor", [])]

    ns.apply(EXAMPLES / "reserved-partition.yaml")
    wait_for(lambda: len(holders()) == 2, "both holders")
    first, shares = holders()[0], ns.allocation("reserved")
    ns.apply(EXAMPLES / "partition-4.yaml")
    assert gpus_of(ns, "partition-4") == [4, 5, 6, 7]
    ns.apply(EXAMPLES / "reserved-partition-job.yaml")
    [job] = wait_for(lambda: ns.pods("job-name=on-reserved"), "the job's pod")
    assert gpus_of(ns, job) == [0, 1, 2, 3]

    ns.api.patch("Pod", f"{job}/status", {"status": {"phase": "Succeeded"}}, ns.name)
    ns.delete_pods(first)
    wait_for(lambda: len(now := holders()) == 2 and not {job, first} & set(now), "a new holder")
    ns.create(fleet.claim("intruder", mib=1024))

    assert "cannot allocate" in verdicts.refusal(
        fleet.try_pod(ns.api, fleet.pod("intruder", "intruder"), ns.name)
    )
    assert ns.allocation("reserved") == shares


def test_a_pool_for_large_jobs_stays_whole(cluster, ns):
    for name in ("large", "other"):
        fleet.add_node(ns.api, fleet.node(name), "a100x8")
    cluster.kubectl("label", "node", "large", "pool=large-jobs")
    cluster.kubectl("taint", "node", "large", "pool=large-jobs:NoSchedule")
    ns.apply(EXAMPLES / "deployment.yaml")
    wait_for(lambda: len(ns.pods("app=replicas")) == 3, "three replicas")
    assert {ns.wait_scheduled(pod) for pod in ns.pods("app=replicas")} == {"other"}

    ns.create(next(yaml.safe_load_all((EXAMPLES / "partition-8.yaml").read_text())))
    ns.apply(EXAMPLES / "node-pools.yaml")

    assert ns.wait_scheduled("large-job") == "large"


def test_the_packing_profile_keeps_replicas_together_where_the_default_spreads_them(cluster, ns):
    for name in "abcd":
        fleet.add_node(ns.api, fleet.node(name), "a100x8")
    ns.create(builders.template(fleet.claim("share", mib=1024)))

    def nodes_used(scheduler):
        pod = fleet.pod(
            scheduler, templates=["share"], requests={"cpu": "4", "memory": "16Gi"}, schedulerName=scheduler
        )
        ns.create(builders.deployment(pod, replicas=4))
        wait_for(lambda: len(ns.pods(f"app={scheduler}")) == 4, "four replicas")
        return {ns.wait_scheduled(each) for each in ns.pods(f"app={scheduler}")}

    cluster.restart_scheduler(REPOSITORY / "manifests/scheduler/packing.yaml")
    try:
        assert len(nodes_used("gpu-packing")) == 1
        assert len(nodes_used("default-scheduler")) > 1
    finally:
        cluster.stop_scheduler()
