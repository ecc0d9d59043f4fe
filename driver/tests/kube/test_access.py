import subprocess
import sys

import pytest

from aliquot.kube import access
from aliquot.model.errors import AliquotError


@pytest.fixture
def account(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    (tmp_path / "token").write_text("first\n")
    (tmp_path / "ca.crt").touch()
    return tmp_path


def test_a_pod_follows_its_token_as_the_kubelet_replaces_it(account, monkeypatch):
    found = access.in_pod(account)
    assert (found.host, found.credentials()) == ("https://[fd00::1]:6443", {"Authorization": "Bearer first"})
    monkeypatch.setattr(access, "_TOKEN_SECONDS", -1)

    (account / "token").unlink()
    assert found.credentials() == {"Authorization": "Bearer first"}
    (account / "token").write_text("second")
    assert found.credentials() == {"Authorization": "Bearer second"}


@pytest.mark.parametrize("name", ["token", "ca.crt"])
def test_a_pod_without_its_service_account_is_told_what_is_missing(account, name):
    (account / name).unlink()

    with pytest.raises(AliquotError, match=name):
        access.in_pod(account)


def test_the_plugin_does_not_load_the_kubernetes_client_unless_it_has_a_kubeconfig():
    check = "import sys, aliquot.cli.plugin; sys.exit('kubernetes' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
