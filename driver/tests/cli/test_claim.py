"""`aliquot claim` with no cluster."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from aliquot.cli import main
from aliquot.model.errors import AliquotError


@pytest.fixture
def claim(tmp_path):
    def run(*flags):
        arguments = ["claim", f"--kubeconfig={tmp_path}/none", *flags]
        return CliRunner().invoke(main.build(arguments), arguments, catch_exceptions=False)

    return run


@pytest.mark.parametrize(("output", "load"), [("yaml", yaml.safe_load), ("json", json.loads)])
def test_a_size_needs_no_cluster_and_the_warning_stays_out_of_the_manifest(claim, output, load):
    done = claim("--memory=10240Mi", "--limit=16Gi", "--name=no", "-n", "123", "-o", output)

    manifest = load(done.stdout)
    devices = manifest["spec"]["spec"]["devices"]
    assert manifest["metadata"] == {"name": "no", "namespace": "123"}
    assert devices["requests"][0]["exactly"]["capacity"] == {"requests": {"memory": "10Gi"}}
    assert devices["config"][0]["opaque"]["parameters"]["memoryLimit"] == "16Gi"
    assert "not checked against any GPU" in done.stderr


@pytest.mark.parametrize("name", ["1e3", "0o17", "08", "y", "n", "null"])
def test_a_name_that_kubectl_would_take_for_another_type_is_quoted(claim, name):
    assert f"name: '{name}'\n" in claim(f"--name={name}").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory=0.5", "--memory: .*use --portion 0.5"),
        ("--memory=10GB", "--memory: .*such as 10Gi"),
        ("--memory=1Gi --portion=0.5", "use one of them"),
        ("--portion=0.5 --limit=0.25", "--limit: 0.25 is below the share of 0.5"),
        ("--portion=0.5", "--portion needs to list the cluster's ResourceSlices"),
        ("--model=H100", "--model needs to list the cluster's ResourceSlices"),
        ("--name=Half_GPU", "--name: .*such as half-gpu"),
        ("--namespace=a.b", "--namespace: .*such as team-a"),
    ],
)
def test_bad_flags_are_named(claim, flags, message):
    with pytest.raises(AliquotError, match=message):
        claim(*flags.split())
