import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from aliquot.sim import control, simulate

NOBODY = 65534


class Bench:
    """A simulated host, and the programs that one test runs on it."""

    def __init__(self, spec, folder, cleanup):
        self.folder, self.cleanup, self.pipe = folder, cleanup, folder / "pipe"
        self.spec = spec
        self.host, self.sim = simulate(spec, folder), control(spec, folder)
        self.nvml = self.host.load_nvml()
        self.nvml.nvmlInit()
        self.on_mps = {"CUDA_MPS_PIPE_DIRECTORY": str(self.pipe)}

    def handle(self, index=0):
        return self.nvml.nvmlDeviceGetHandleByIndex(index)

    def uuid(self, index=0):
        return self.sim.gpu(index).uuid

    def spawn(self, program, *arguments, env=None, cgroup=None, **options):
        argv = [str(self.host.driver_root / "usr/bin" / program), *map(str, arguments)]
        if cgroup:
            argv = ["/bin/sh", "-c", 'echo $$ >>"$0/cgroup.procs" && exec "$@"', cgroup, *argv]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(self.folder / "nowhere"), **(env or {})}
        process = subprocess.Popen(argv, env=env, text=True, **(pipes | options))
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def run(self, program, *arguments, stdin="", **options):
        """The exit status, and all that it printed."""
        process = self.spawn(program, *arguments, **options)
        output = "".join(process.communicate(stdin, 60))
        return process.returncode, output.strip()

    def alloc(self, *arguments, **options):
        return self.run("gpu-alloc", *arguments, **options)[0]

    def info(self, *arguments, **options):
        status, output = self.run("gpu-alloc", "--info", *arguments, **options)
        assert status == 0, output
        pairs = (word.split("=") for word in output.split())
        return {key: int(value) if value.isdecimal() else value for key, value in pairs}

    def hold(self, *arguments, **options):
        process = self.spawn("gpu-alloc", *arguments, "--hold", **options)
        assert process.stdout.readline().startswith("holding"), process.stderr.read()
        return process

    def daemon(self, *flags, **env):
        process = self.spawn("nvidia-cuda-mps-control", *flags, "-f", env=self.on_mps | env)
        assert any("Starting control daemon" in line for line in process.stdout), process.stderr.read()
        return process

    def v2(self, *lines, **options):
        text = "".join(f"{line}\n" for line in lines)
        status, output = self.run("nvidia-cuda-mps-control", stdin=text, env=self.on_mps, **options)
        assert status == 0, output
        return output.splitlines()

    def v3(self, command, **options):
        return self.run("nvidia-cuda-mps-control", "-p", 3, *command.split(), env=self.on_mps, **options)

    def cgroup(self, name):
        path = self.host.cgroup_root / name
        path.mkdir()
        (path / "cgroup.subtree_control").write_text("misc dmem\n")
        return path

    def limit(self, cgroup, soft, hard, gpu=0):
        limits = ("--soft-limit", soft, "--hard-limit", hard)
        return self.run("nvidia-smi", "memory-limits", "--set", "-n", cgroup, *limits, "-i", gpu)

    def read_limit(self, cgroup, gpu=0):
        status, output = self.run("nvidia-smi", "memory-limits", "--get", "-n", cgroup, "-i", gpu)
        return output if status else [line.partition(": ")[2] for line in output.splitlines()[1:]]

    def processes(self, index=0):
        return [(each["kind"], each["memoryMiB"]) for each in self.sim.status()["gpus"][index]["processes"]]

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return value


@pytest.fixture
def bench():
    """Makes a Bench from `PROFILE[@DRIVER]`, and any keys of a profile file to go on top."""
    # Not tmp_path, which is too long for a pipe directory and closed to other users.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, contextlib.ExitStack() as cleanup:

        def make(spec="l4x2", **keys):
            folder = Path(scratch)
            folder.chmod(0o755)
            if keys:
                base, at, driver = spec.partition("@")
                (folder / "profile.yaml").write_text(yaml.safe_dump({"base": base, **keys}))
                spec = f"{folder}/profile.yaml{at}{driver}"
            return Bench(spec, folder, cleanup)

        yield make


@pytest.fixture
def nobody():
    if os.geteuid():
        pytest.skip("running a program as another user needs root")
    return NOBODY
