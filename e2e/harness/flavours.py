"""The kinds of cluster that tests can ask for."""

from dataclasses import dataclass

ALPHA_GATES = (
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
    "ResourceHealthStatus",
)


@dataclass(frozen=True)
class Flavour:
    """A Kubernetes release, what is switched on in it, and whether there is a kubelet."""

    name: str
    version: str = "1.34.3"
    gates: tuple[str, ...] = ()
    extra_apis: tuple[str, ...] = ()
    api_server_flags: tuple[str, ...] = ()
    resource_api: str = "resource.k8s.io/v1"
    kubelet: bool = True


# DeviceTaintRules are served by the alpha API alone.
_ALPHA_APIS = ("resource.k8s.io/v1alpha3",)
_BETA_API = "resource.k8s.io/v1beta1"

FLAVOURS = {
    flavour.name: flavour
    for flavour in (
        Flavour("default", gates=ALPHA_GATES, extra_apis=_ALPHA_APIS),
        Flavour("gates-off"),
        Flavour(
            "1.32",
            version="1.32.3",
            gates=("DynamicResourceAllocation",),
            extra_apis=(_BETA_API,),
            resource_api=_BETA_API,
        ),
        Flavour("control-plane", gates=ALPHA_GATES, extra_apis=_ALPHA_APIS, kubelet=False),
    )
}
