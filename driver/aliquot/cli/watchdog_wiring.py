"""Attaches the sampler and the watchdog to a node's plugin."""

from functools import partial

from aliquot.kube import pods
from aliquot.plugin.node import Node
from aliquot.usage.sampler import Sampler
from aliquot.watchdog.guard import Watchdog


def attach(node: Node) -> Sampler:
    sampler = Sampler(
        node.nvml,
        catalog=lambda: node.catalog,
        records=node.store.records,
        pods=node.pods.all,
        interval=lambda: node.config.sample_seconds,
        mps_root=node.mps.mailbox.folder,
        urgent=(node.scrapes, node.prepares),
    )
    watchdog = Watchdog(
        node.events,
        partial(pods.evict, node.api),
        policies=lambda: node.config.policies,
        is_leader=node.active,
    )
    sampler.subscribe(watchdog.observe)
    node.loops += [sampler.loop, watchdog.loop]

    # The first sample comes before the GPUs and the pods are known, and the next could be minutes away.
    pods_known = False

    def pods_changed() -> None:
        nonlocal pods_known
        if not pods_known:
            pods_known = True
            sampler.loop.wake()

    node.pod_listeners.append(pods_changed)
    node.offering.listeners.append(sampler.loop.wake)
    return sampler
