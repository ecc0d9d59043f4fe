"""The MPS v2 stand-in with a GPU. e2e/tests/test_mps_contract.py has what the real one does without."""

import time

import pytest

CONTEXT = 300
SET, GET = "set_default_device_pinned_mem_limit 0", "get_default_device_pinned_mem_limit 0"
PINNED = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


@pytest.fixture
def node(bench):
    """With a daemon for GPU 1."""
    made = bench("l4x2@580")
    made.process = made.daemon(CUDA_VISIBLE_DEVICES=made.uuid(1))
    return made


def cap(node, **env):
    return node.info(env=node.on_mps | env)["free"] + CONTEXT


def test_the_limit_is_exact_and_counts_each_process_alone(node):
    assert node.v2(f"{SET} 1536M", GET) == ["1G"]

    holders = [node.hold(1536 - CONTEXT, env=node.on_mps) for _ in range(2)]

    assert node.alloc(1537 - CONTEXT, env=node.on_mps) == 2
    assert sorted(node.processes(1)) == [("client", 1536), ("client", 1536), ("server", 28)]
    pids = [holder.pid for holder in holders]
    [server] = node.v2("get_server_list")
    assert node.v2(f"get_client_list {server}") == [str(pid) for pid in pids]
    assert {p.pid for p in node.nvml.nvmlDeviceGetMPSComputeRunningProcesses(node.handle(1))} == set(pids)
    assert {p.pid for p in node.nvml.nvmlDeviceGetComputeRunningProcesses(node.handle(1))} == {
        *pids,
        int(server),
    }


def test_a_default_binds_only_the_next_server(node):
    assert cap(node) > 20000
    [server] = node.v2(f"{SET} 1024M", "get_server_list")
    assert cap(node) > 20000

    node.v2(f"shutdown_server {server}")

    assert cap(node) == 1024


def test_the_variable_only_lowers_the_limit_but_a_bad_entry_drops_it(node):
    node.v2(f"{SET} 2048M")

    assert cap(node, **{PINNED: "0=1G"}) == 1024
    assert cap(node, **{PINNED: f"{node.uuid(1)}=512MB"}) == 512
    assert cap(node, **{PINNED: "0=4G"}) == 2048
    assert cap(node, **{PINNED: "0=1G,1=1G"}) > 20000


def test_a_missed_pipe_or_a_dead_daemon_runs_uncapped(node):
    node.v2(f"{SET} 1024M")
    assert (node.alloc(5000, env=node.on_mps), node.alloc(5000, env={PINNED: "0=1G"})) == (2, 0)

    assert node.sim.kill_mps(0) == node.sim.kill_mps(pipe="elsewhere") == []
    assert node.sim.kill_mps(1) == [node.process.pid]

    assert (node.pipe / "control").is_socket()
    assert node.alloc(5000, env=node.on_mps) == 0
    node.until(lambda: node.processes(1) == [])


def test_terminating_a_client_spares_the_other_and_a_crash_of_the_server_does_not(node):
    first, second = (node.hold(100, env=node.on_mps) for _ in range(2))
    [server] = node.v2("get_server_list")

    assert node.v2(f"terminate_client {server} {first.pid}") == ["0"]
    assert (first.wait(), second.poll()) == (5, None)
    assert "(810)" in first.stderr.read()

    assert node.sim.crash_servers(1) == [node.process.pid]
    assert second.wait() == 5
    assert "(806)" in second.stderr.read()


def test_quit_waits_for_clients(node):
    holder = node.hold(100, env=node.on_mps)
    front_end = node.spawn("nvidia-cuda-mps-control", env=node.on_mps)
    print("quit", file=front_end.stdin, flush=True)
    next(line for line in node.process.stdout if "Cmd:quit" in line)
    assert node.v2("get_server_list")

    holder.kill()

    assert (front_end.wait(), node.process.wait()) == (0, 0)


def test_another_user_may_only_read_and_waits_for_the_server(node, nobody):
    assert "Insufficient privileges for UID 65534" in node.v2(f"{SET} 9G", GET, user=nobody)[0]
    assert node.v2(GET) == []
    holder = node.hold(100, env=node.on_mps)

    waiting = node.spawn("gpu-alloc", 100, env=node.on_mps, user=nobody)
    assert node.alloc(100, env=node.on_mps) == 0
    assert waiting.poll() is None

    holder.kill()
    assert waiting.wait() == 0


def test_a_multi_user_server_takes_everyone_at_once(bench, nobody):
    node = bench("t4x1@580")
    node.daemon("-multiuser-server")

    node.hold(100, env=node.on_mps)
    node.hold(100, env=node.on_mps, user=nobody)

    assert sorted(kind for kind, _ in node.processes()) == ["client", "client", "server"]


def test_a_server_that_exits_fails_its_clients(node):
    node.sim.servers_exit()
    assert node.run("gpu-alloc", 1, env=node.on_mps) == (
        4,
        "gpu-alloc: CUDA_ERROR_MPS_CONNECTION_FAILED (805)",
    )

    node.sim.servers_exit(False)
    assert node.alloc(1, env=node.on_mps) == 0


def test_limit_faults(node):
    node.sim.mps_limits("reject")
    assert node.v2(f"{SET} 2G")[0].startswith("Insufficient privileges")
    node.sim.mps_limits("ignore")
    assert node.v2(f"{SET} 2G", GET) == []

    node.sim.mps_limits("slow", 0.2)
    started = time.monotonic()
    assert node.v2(f"{SET} 2G", GET) == ["2G"]
    assert time.monotonic() - started >= 0.2


def test_a_background_daemon_logs_to_files(bench):
    node = bench("t4x1@580")
    node.cleanup.callback(node.sim.kill_mps)

    env = node.on_mps | {"CUDA_MPS_LOG_DIRECTORY": str(node.folder)}
    assert node.run("nvidia-cuda-mps-control", "-d", env=env) == (0, "")

    assert node.v2("get_default_active_thread_percentage") == ["100.0"]
    assert "Starting control daemon" in (node.folder / "control.log").read_text()
