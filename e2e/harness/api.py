"""A small client for the API server, on plain dictionaries.

It shares no code with the driver's client, so that tests see the cluster independently.
"""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import requests
import websocket

from e2e.harness.errors import HarnessError
from e2e.harness.waiting import TIMEOUT

Object = dict[str, Any]

_GROUPS = {
    "v1": "ConfigMap Event Namespace Node Pod ResourceQuota Secret Service ServiceAccount",
    "apps/v1": "DaemonSet Deployment ReplicaSet StatefulSet",
    "batch/v1": "Job",
    "policy/v1": "PodDisruptionBudget",
}
_USUAL_VERSION = {kind: version for version, kinds in _GROUPS.items() for kind in kinds.split()}
_STDOUT, _STDERR, _STATUS = 1, 2, 3


class ApiError(HarnessError):
    """The API server refused a request."""

    def __init__(self, status: int, message: str):
        super().__init__(message)
        self.status = status


class Api:
    """Objects are named by kind, as in `api.get("Pod", "web", "default")`."""

    def __init__(self, server: str, authority: Path, token: str, resource_api: str):
        self.server = server
        self.authority = authority
        self.session = requests.Session()
        self.session.trust_env = False  # or proxies and CA bundles of the machine would apply
        self.session.verify = str(authority)
        self.session.headers["Authorization"] = f"Bearer {token}"
        self._resource_api = resource_api
        self._resources: dict[str, dict[str, Object]] = {}
        self._versions = dict(_USUAL_VERSION)

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send any request; `options` are those of `requests`. A refusal raises `ApiError`."""
        options.setdefault("timeout", TIMEOUT)
        response = self.session.request(method, self.server + path, **options)
        if not response.ok:
            try:
                reason = response.json()["message"]
            except (ValueError, KeyError):
                reason = response.text
            raise ApiError(response.status_code, f"{method} {path}: {reason}")
        return response

    def path(self, kind: str, name: str = "", namespace: str = "", version: str = "") -> str:
        """The URL path of an object, or with no name of its collection."""
        version = version or self._version_of(kind)
        if kind not in self._kinds_in(version):
            raise HarnessError(f"the server has no kind {kind} in {version}")
        resource = self._kinds_in(version)[kind]
        scope = f"namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return "/".join(filter(None, [_root(version), scope, resource["name"], name]))

    def create(self, manifest: Object, namespace: str = "", **query: str) -> Object:
        """Create an object. As with kubectl, an unknown field is an error."""
        namespace = manifest["metadata"].get("namespace", namespace)
        path = self.path(manifest["kind"], "", namespace, manifest["apiVersion"])
        params = {"fieldValidation": "Strict", **query}
        return self._send("POST", path, manifest, "application/json", params)

    def apply(self, manifest: Object, namespace: str = "") -> Object:
        """Create or update an object by server-side apply."""
        meta = manifest["metadata"]
        namespace = meta.get("namespace", namespace)
        path = self.path(manifest["kind"], meta["name"], namespace, manifest["apiVersion"])
        params = {"fieldManager": "e2e", "force": "true"}
        return self._send("PATCH", path, manifest, "application/apply-patch+yaml", params)

    def patch(self, kind: str, name: str, change: Object, namespace: str = "") -> Object:
        """Merge-patch an object. For its status, name it `NAME/status`."""
        path = self.path(kind, name, namespace)
        return self._send("PATCH", path, change, "application/merge-patch+json", {})

    def get(self, kind: str, name: str, namespace: str = "") -> Object:
        """Read an object."""
        found: Object = self.request("GET", self.path(kind, name, namespace)).json()
        return found

    def find(self, kind: str, name: str, namespace: str = "") -> Object | None:
        """Read an object that may not exist."""
        matches = self.list(kind, namespace, fields=f"metadata.name={name}")
        return matches[0] if matches else None

    def list(self, kind: str, namespace: str = "", *, labels: str = "", fields: str = "") -> list[Object]:
        """List objects, in all namespaces unless one is named."""
        params = {"labelSelector": labels, "fieldSelector": fields}
        found = self.request("GET", self.path(kind, "", namespace), params=params).json()
        return list(found["items"])

    def delete(self, kind: str, name: str = "", namespace: str = "", **query: str | int) -> None:
        """Start deleting an object, if it exists, or with no name all of that kind."""
        try:
            params = {"propagationPolicy": "Background", **query}
            self.request("DELETE", self.path(kind, name, namespace), params=params)
        except ApiError as error:
            if error.status != requests.codes.not_found:
                raise

    def exec(
        self, pod: str, namespace: str, command: Sequence[str], container: str, timeout: float
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command in a container, by way of the API server and the kubelet."""
        query = {"command": command, "container": container, "stdout": 1, "stderr": 1}
        path = f"{self.path('Pod', pod, namespace)}/exec?{urlencode(query, doseq=True)}"
        stream = websocket.create_connection(
            self.server.replace("https", "wss", 1) + path,
            timeout=timeout,
            header={"Authorization": self.session.headers["Authorization"]},
            subprotocols=["v4.channel.k8s.io"],
            sslopt={"ca_certs": str(self.authority)},
            http_no_proxy=["*"],
        )
        channels = dict.fromkeys((_STDOUT, _STDERR, _STATUS), b"")
        try:
            while isinstance(frame := stream.recv(), bytes) and frame:
                channels[frame[0]] += frame[1:]
        finally:
            stream.shutdown()  # type: ignore[no-untyped-call]
        output = (channels[number].decode(errors="replace") for number in (_STDOUT, _STDERR))
        return subprocess.CompletedProcess(command, _exit_code(channels[_STATUS]), *output)

    def _send(self, method: str, path: str, body: Object, kind: str, params: Object) -> Object:
        # As kubectl writes it: the server compares opaque config byte for byte.
        data = json.dumps(body, sort_keys=True, separators=(",", ":"))
        headers = {"Content-Type": kind}
        answer: Object = self.request(method, path, data=data, params=params, headers=headers).json()
        return answer

    def _kinds_in(self, version: str) -> dict[str, Object]:
        if version not in self._resources:
            served = self.request("GET", _root(version)).json()["resources"]
            self._resources[version] = {r["kind"]: r for r in served if "/" not in r["name"]}
        return self._resources[version]

    def _version_of(self, kind: str) -> str:
        if kind not in self._versions:
            groups = self.request("GET", "/apis").json()["groups"]
            served = [version["groupVersion"] for group in groups for version in group["versions"]]
            having = (v for v in (self._resource_api, "v1", *served) if kind in self._kinds_in(v))
            self._versions[kind] = next(having, "v1")
        return self._versions[kind]


def _root(version: str) -> str:
    return "/api/v1" if version == "v1" else f"/apis/{version}"


def _exit_code(report: bytes) -> int:
    status = json.loads(report or "{}")
    if status.get("status") == "Success":
        return 0
    if status.get("reason") == "NonZeroExitCode":
        return int(status["details"]["causes"][0]["message"])
    raise HarnessError(f"exec failed: {status.get('message', 'the stream ended with no status')}")
