"""The shipped monitoring files, as a plain Prometheus needs them."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from e2e.harness import REPOSITORY

FOLDER = REPOSITORY / "manifests/monitoring"

_VARIABLES = {"$node": ".*", "$namespace": ".*", "$__rate_interval": "5m"}


def rules() -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "rules.yaml").read_text())["spec"]


def alerts() -> dict[str, str]:
    return {rule["alert"]: rule["expr"] for group in rules()["groups"] for rule in group["rules"]}


def dashboard_queries() -> Iterator[str]:
    """Those of its panels and its variables, with everything selected."""
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield re.sub(r"\$\w+", lambda name: _VARIABLES[name[0]], target["expr"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            yield re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2!=""}', variable["query"])


def documented_join() -> str:
    text = (REPOSITORY / "docs/metrics.md").read_text()
    return next(block for block in re.findall(r"```promql\n(.*?)```", text, re.DOTALL) if "DCGM_FI_" in block)


def scrape_config(address: str, node: str) -> dict[str, Any]:
    """The PodMonitor as the Prometheus Operator would apply it to one plugin pod, but every second."""
    (endpoint,) = yaml.safe_load((FOLDER / "podmonitor.yaml").read_text())["spec"]["podMetricsEndpoints"]
    target = {"namespace": "aliquot", "pod": "aliquot-plugin-x", "container": "plugin", "endpoint": "http"}
    return {
        "job_name": "aliquot",
        "scrape_interval": "1s",
        "honor_labels": endpoint["honorLabels"],
        "static_configs": [
            {"targets": [address], "labels": {**target, "__meta_kubernetes_pod_node_name": node}}
        ],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in step.items()}
            for step in endpoint["relabelings"]
        ],
    }
