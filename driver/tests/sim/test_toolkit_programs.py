"""nvidia-ctk, nvidia-cdi-hook, and the shell that mirrors a container's cgroup for hooks."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from aliquot.hardware.discovery import Scanner
from aliquot.hardware.nvml import Nvml
from aliquot.hardware.toolkit import Toolkit


def tool(node, name, *arguments, stdin=""):
    return node.run(node.host.toolkit_dir / name, *arguments, stdin=stdin)


def generate(node, *flags):
    root = f"--driver-root={node.host.driver_root}"
    status, output = tool(node, "nvidia-ctk", "cdi", "generate", "--format=json", root, *flags)
    return output if status else json.loads(output)


def paths(edits):
    return [node["path"] for node in edits["deviceNodes"]]


@pytest.mark.parametrize(("driver", "hooks"), [(580, []), (615, ["apply-cuda-memory-limits"])])
def test_the_spec_has_the_real_one_s_traps(bench, driver, hooks):
    node = bench(f"l4x2@{driver}")

    spec = generate(node)

    devices = {device["name"]: device["containerEdits"] for device in spec["devices"]}
    assert list(devices) == ["0", node.uuid(0), "1", node.uuid(1), "all"]
    assert paths(devices["all"]) == ["/dev/nvidia1", "/dev/nvidia0"]
    assert "minor" not in devices["1"]["deviceNodes"][0]
    assert [hook["args"][1] for hook in devices["0"].get("hooks", [])] == hooks
    mounts = {mount["containerPath"]: mount["hostPath"] for mount in spec["containerEdits"]["mounts"]}
    assert {"/tmp/nvidia-mps", "/usr/bin/nvidia-cuda-mps-control", "/usr/bin/gpu-alloc"} <= set(mounts)
    assert all(Path(path).exists() for path in mounts.values())


def test_one_lost_gpu_fails_every_run_that_lists_a_gpu(bench):
    node = bench()
    usual = generate(node, "--device-id=1")
    assert [device["name"] for device in usual["devices"]] == ["1", node.uuid(1), "all"]

    node.sim.lose(0)

    assert "GPU is lost" in generate(node)
    assert "GPU is lost" in generate(node, f"--device-id={node.uuid(1)}")
    assert generate(node, "--device-id=none")["containerEdits"] == usual["containerEdits"]


def test_transform_moves_host_paths(bench):
    node = bench()
    flags = (f"--from={node.host.driver_root}", "--to=/run/nvidia/driver")

    _, output = tool(node, "nvidia-ctk", "cdi", "transform", "root", *flags, stdin=json.dumps(generate(node)))

    [device] = json.loads(output)["devices"][0]["containerEdits"]["deviceNodes"]
    assert (device["path"], device["hostPath"]) == ("/dev/nvidia1", "/run/nvidia/driver/dev/nvidia1")


def test_the_production_code_finds_the_nodes_of_a_gpu_and_of_an_instance(bench):
    node = bench("a100-mig")
    inventory = Scanner(node.host, Nvml(node.host)).scan()
    split, whole = inventory.gpus
    toolkit = Toolkit(node.host, node.folder / "bin", node.folder / "run")

    assert paths(toolkit.edits(inventory, whole, None)[1]) == ["/dev/nvidia0"]
    edits = toolkit.edits(inventory, split, split.mig_instances[1])[1]
    assert paths(edits) == [
        "/dev/nvidia1",
        "/dev/nvidia-caps/nvidia-cap165",
        "/dev/nvidia-caps/nvidia-cap166",
    ]
    assert edits["deviceNodes"][1]["major"] == 122


def test_the_memory_hook_passes_when_it_does_nothing(bench):
    new, old = bench(), bench("l4x2@580")
    state = json.dumps({"pid": os.getpid(), "bundle": str(new.folder)})

    def hook(node, *env):
        (new.folder / "config.json").write_text(json.dumps({"process": {"env": env}}))
        return tool(node, "nvidia-cdi-hook", "apply-cuda-memory-limits", "--gpu-id", node.uuid(), stdin=state)

    assert hook(new, "NVIDIA_GPU_MEMORY_LIMIT=1024") == (0, "")
    assert hook(new, "NVIDIA_GPU_MEMORY_LIMIT=1Gi", "NVIDIA_GPU_MEMORY_REQUEST=1")[0] == 1
    assert hook(old) == (0, "Unsupported CDI hook: apply-cuda-memory-limits")


def test_the_shell_hands_a_hook_its_state_arguments_and_status(bench):
    state = json.dumps({"pid": os.getpid(), "id": "a 'b' $c\\n"}) + "\n"

    done = subprocess.run(
        [bench().host.shell, "-c", 'cat; echo "$1"; exit 7', "hook", "two words"],
        input=state,
        capture_output=True,
        text=True,
        env={},
        check=False,
    )

    assert (done.returncode, done.stdout, done.stderr) == (7, f"{state}two words\n", "")
