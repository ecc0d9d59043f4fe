"""The command line and config file of each Kubernetes component."""

import json
from pathlib import Path

import yaml

from e2e.harness import tools
from e2e.harness.api import Object
from e2e.harness.flavours import Flavour
from e2e.harness.images import BUSYBOX
from e2e.harness.keeper import NODE_IP, NODE_NAME, POD_RANGE, SERVICE_RANGE

_QPS, _BURST = 1000, 2000


def etcd(folder: Path) -> list[str]:
    """The store. Nothing in it outlives the cluster, so it never waits for the disk."""
    return ["etcd", f"--data-dir={folder}/disk/etcd", "--unsafe-no-fsync", "--log-level=warn"]


def api_server(folder: Path, flavour: Flavour) -> list[str]:
    """The API server, with RBAC and bound service-account tokens."""
    return [
        "kube-apiserver",
        _gates(flavour),
        "--runtime-config=" + ",".join(f"{api}=true" for api in flavour.extra_apis),
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={NODE_IP}",
        "--secure-port=443",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=Node,RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={folder}/tls.key",
        f"--service-account-signing-key-file={folder}/tls.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        # Webhooks are called at their pods' addresses, as no kube-proxy serves their Services.
        "--enable-aggregator-routing",
        # Only the node lifecycle controller would lift the taint that new Nodes get.
        *([] if flavour.kubelet else ["--disable-admission-plugins=TaintNodesByCondition"]),
        *flavour.api_server_flags,
    ]


def controller_manager(folder: Path, flavour: Flavour) -> list[str]:
    """The controllers. With no kubelet, Nodes that tests make up are never declared dead."""
    return [
        "kube-controller-manager",
        _gates(flavour),
        f"--kubeconfig={folder}/kubeconfig-node",
        f"--kube-api-qps={_QPS}",
        f"--kube-api-burst={_BURST}",
        "--leader-elect=false",
        "--secure-port=0",
        f"--root-ca-file={folder}/tls.crt",
        f"--service-account-private-key-file={folder}/tls.key",
        "--controllers=*" + ("" if flavour.kubelet else ",-node-lifecycle-controller"),
    ]


def scheduler(folder: Path, flavour: Flavour, config: Path | Object | None) -> list[str]:
    """The stock scheduler. Of a given KubeSchedulerConfiguration, only the connection is changed."""
    given = yaml.safe_load(config.read_text()) if isinstance(config, Path) else config
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "podMaxBackoffSeconds": 1,
        **(given or {}),
        "leaderElection": {"leaderElect": False},
        "clientConnection": {
            "kubeconfig": f"{folder}/kubeconfig-node",
            "qps": _QPS,
            "burst": _BURST,
        },
    }
    return [
        "kube-scheduler",
        _gates(flavour),
        f"--config={_write(folder / 'scheduler.json', settings)}",
        "--authorization-always-allow-paths=/healthz,/readyz,/livez,/metrics",
        f"--tls-cert-file={folder}/tls.crt",
        f"--tls-private-key-file={folder}/tls.key",
    ]


def containerd(folder: Path) -> list[str]:
    """The runtime, with CDI. Its store is in memory, which makes pods start sooner."""
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isDefaultGateway": True,
        "ipam": {"type": "host-local", "subnet": POD_RANGE},
    }
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    networks = _write(folder / "cni/pods.conflist", network).parent
    settings = {
        "enable_cdi": True,
        "sandbox_image": BUSYBOX,
        # These let it run where root lacks CAP_SYS_RESOURCE, hugetlb or AppArmor's tools.
        "restrict_oom_score_adj": True,
        "disable_hugetlb_controller": True,
        "disable_apparmor": True,
        "cni.conf_dir": str(networks),
        "cni.bin_dir": str(tools.node_programs() / "usr/lib/cni"),
    }
    lines = ["version = 2", '[plugins."io.containerd.grpc.v1.cri"]']
    lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    config = folder / "containerd.toml"
    config.write_text("\n".join(lines) + "\n")
    return ["containerd", f"--config={config}", "--root=/run/containerd-store"]


def kubelet(folder: Path, flavour: Flavour) -> list[str]:
    """The kubelet, set to leave the machine alone."""
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": f"{folder}/tls.crt",
        "tlsPrivateKeyFile": f"{folder}/tls.key",
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "50Mi"},
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "maxPods": 250,
        "kubeAPIQPS": _QPS,
        "kubeAPIBurst": _BURST,
        "eventRecordQPS": 0,
        # A failed Prepare is tried again at the next sync, which is a minute away by default.
        "syncFrequency": "3s",
    }
    return [
        "kubelet",
        _gates(flavour),
        f"--config={_write(folder / 'kubelet.json', settings)}",
        f"--kubeconfig={folder}/kubeconfig-node",
        f"--hostname-override={NODE_NAME}",
        f"--node-ip={NODE_IP}",
    ]


def _gates(flavour: Flavour) -> str:
    return "--feature-gates=" + ",".join(f"{gate}=true" for gate in flavour.gates)


def _write(path: Path, content: Object) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))
    return path
