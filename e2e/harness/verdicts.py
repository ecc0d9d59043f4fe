"""What the scheduler has made of a pod."""

import re

from e2e.harness.api import Object


def refusal(of_pod: Object) -> str:
    """What the scheduler said when it last turned the pod down."""
    conditions = of_pod["status"].get("conditions", [])
    return next((each.get("message", "") for each in conditions if each["type"] == "PodScheduled"), "")


def decided(of_pod: Object) -> bool:
    """Bound or turned down, but not while the scheduler has yet to hear of the pod's claim."""
    said = refusal(of_pod)
    return "nodeName" in of_pod["spec"] or (bool(said) and not re.search("not found|could not find", said))
