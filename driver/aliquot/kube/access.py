"""Where the API server is, and how to be let in."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import urllib3
import yaml

from aliquot.model.errors import AliquotError
from aliquot.system import files

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECTIONS = 16
_TOKEN_SECONDS = 60
# A server that vanishes sends nothing, and its watches would stay open for minutes.
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 3))
        if hasattr(socket, name)
    ),
]


class Access(NamedTuple):
    host: str
    pool: urllib3.PoolManager
    credentials: Callable[[], dict[str, str]]
    """The headers for the next request."""
    namespace: str = "default"


def find(kubeconfig: str | None, context: str | None) -> Access:
    """Uses the given kubeconfig, else KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
    # A context names a cluster, which may not be the pod's own.
    if not kubeconfig and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
        return in_pod(SERVICE_ACCOUNT)
    return _from_kubeconfig(kubeconfig or "~/.kube/config", context)


def in_pod(account: Path) -> Access:
    """Without the Kubernetes client, which would be a fifth of a daemon's memory."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    try:
        token = _Token(account / "token")
        (account / "ca.crt").stat()
    except OSError as error:
        raise AliquotError(f"no access to a cluster ({error}); set KUBECONFIG, or mount a token") from error
    pool = urllib3.PoolManager(
        maxsize=_CONNECTIONS, ca_certs=str(account / "ca.crt"), socket_options=_SOCKET_OPTIONS
    )
    return Access(
        f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", pool, token.headers
    )


class _Token:
    """The kubelet replaces the file well before the token expires."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text, self._read_at = path.read_text().strip(), time.monotonic()

    def headers(self) -> dict[str, str]:
        if time.monotonic() > self._read_at + _TOKEN_SECONDS:
            self._read_at = time.monotonic()
            self._text = files.read_text(self._path) or self._text
        return {"Authorization": f"Bearer {self._text}"}


def _from_kubeconfig(paths: str, context: str | None) -> Access:
    from kubernetes import client, config
    from kubernetes.client import rest

    settings: Any = client.Configuration()
    try:
        # kubectl passes over an empty file, which the library refuses.
        paths = os.pathsep.join(itertools.filterfalse(_is_empty, paths.split(os.pathsep))) or paths
        documents = config.kube_config.KubeConfigMerger(paths).config_files.values()
        chosen = _context_in(paths, list(documents), context)
        config.load_kube_config(paths, chosen["name"], settings)
    except (config.ConfigException, OSError, yaml.YAMLError) as error:
        raise AliquotError(f"no access to a cluster ({error}); set KUBECONFIG, or run in a pod") from error
    except (TypeError, AttributeError, KeyError, UnicodeDecodeError) as error:
        raise AliquotError(f"no access to a cluster ({paths} is no kubeconfig); check the path") from error
    settings.connection_pool_maxsize, settings.socket_options = _CONNECTIONS, _SOCKET_OPTIONS
    return Access(
        settings.host,
        rest.RESTClientObject(settings).pool_manager,
        lambda: {auth["key"]: auth["value"] for auth in settings.auth_settings().values() if auth["value"]},
        chosen["context"].get("namespace") or "default",
    )


def _is_empty(path: str) -> bool:
    file = Path(path).expanduser()
    return file.is_file() and not file.stat().st_size


def _context_in(paths: str, documents: list[Any], name: str | None) -> Any:
    if not documents:
        raise AliquotError(
            f"no access to a cluster (there is no file {paths}); "
            "name a kubeconfig with --kubeconfig or KUBECONFIG, or run in a pod"
        )
    # kubectl takes the first file's current context. Left to itself, the library takes the last one's.
    name = name or next(filter(None, (each.get("current-context") for each in documents)), None)
    listed = [entry for each in documents for entry in each.get("contexts") or ()]
    if chosen := next((entry for entry in listed if entry["name"] == name), None):
        return chosen
    lacking = f"no context {name}" if name else "no current context"
    known = ", ".join(entry["name"] for entry in listed)
    remedy = f"name one of these with --context: {known}" if known else "check the path"
    raise AliquotError(f"{paths} has {lacking}; {remedy}")
