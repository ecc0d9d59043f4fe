"""A one-GPU catalog on each tier, and allocations against it."""

from dataclasses import replace

from aliquot.model.allocation import Assignment, ClaimRef
from aliquot.model.claim_config import GpuConfig
from aliquot.model.device import Abilities, Catalog, Enforcement, ManagedGpu
from aliquot.model.gpu import Gpu
from aliquot.model.share import Moment, PreparedClaim

GPU = Gpu("GPU-1", "0000:3b:00.0", 0, 1, total_mib=16384, reserved_mib=384)
CAPACITY = 16000 - 32
MPS = Abilities(Enforcement.MPS, "", sm_sharing=True)
KERNEL = Abilities(Enforcement.KERNEL, "", sm_sharing=True, cgroup_limits=True)
DMEM = replace(KERNEL, soft_limits_leak=True)
BURST = replace(DMEM, burst=True)


def catalog(abilities, gpu=GPU):
    return Catalog(gpus={gpu.name: ManagedGpu(gpu, abilities, CAPACITY)})


def ask(mib, *, device=GPU.name, request="gpu", share="s", admin=False, **config):
    return Assignment(request, "node", device, share, mib, admin, GpuConfig(**config))


def record(grants):
    return PreparedClaim(
        claim=ClaimRef("team", "c", "uid"),
        grants=grants,
        boot_id="b",
        driver_version="580.95.05",
        prepared=Moment(0, 0, "b"),
    )
