L4_USABLE, CONTEXT = 23034 - 471, 300


def test_the_context_and_the_reserve_count(bench):
    node = bench()

    assert node.info() == {
        "total": 23034,
        "free": L4_USABLE - CONTEXT,
        "context": CONTEXT,
        "devices": 2,
        "mps": "none",
        "uuid": node.uuid(),
    }
    assert node.alloc(L4_USABLE - CONTEXT) == 0
    assert node.alloc(L4_USABLE - CONTEXT + 1) == 2
    assert node.processes() == []


def test_racing_processes_never_get_more_than_there_is(bench):
    node = bench()

    racers = [node.spawn("gpu-alloc", 7000, "--hold") for _ in range(8)]

    losers = [racer for racer in racers if not racer.stdout.readline()]
    assert [loser.wait() for loser in losers] == [2] * 5
    assert node.processes() == [("direct", 7300)] * 3


def test_sigterm_ends_a_holder(bench):
    node = bench()
    holder = node.hold(100)

    holder.terminate()

    assert holder.wait(30) == 143
    assert node.processes() == []


def test_cuda_visible_devices_renumbers_and_ends_at_a_bad_entry(bench):
    node = bench()

    assert node.info(env={"CUDA_VISIBLE_DEVICES": "1,0"})["uuid"] == node.uuid(1)
    assert node.info(env={"CUDA_VISIBLE_DEVICES": f"{node.uuid(1)[:12]},7,0"})["devices"] == 1
    assert node.alloc(1, env={"CUDA_VISIBLE_DEVICES": ""}) == 3
    assert node.alloc(1, "--device", 2) == 3


def test_each_mig_instance_has_its_own_memory(bench):
    node = bench("a100-mig")

    node.hold(9728 - CONTEXT, "--device", 2)

    assert node.alloc(0, "--device", 2) == 2
    assert node.info("--device", 3)["free"] == 9728 - CONTEXT


def test_compute_modes(bench):
    node = bench(gpus=[{"computeMode": "EXCLUSIVE_PROCESS"}, {"computeMode": "PROHIBITED"}])

    node.hold(1)

    assert (node.alloc(1), node.alloc(1, "--device", 1)) == (4, 4)


def test_bad_arguments(bench):
    node = bench()

    for arguments in ("", "1G", "-1", "010", "1 2", "1 --device", "1 --busy 101", "9" * 20, "1+1"):
        status, output = node.run("gpu-alloc", *arguments.split())
        assert (status, output[:6]) == (1, "usage:"), arguments
