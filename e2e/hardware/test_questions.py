from e2e.hardware.questions import answers


def test_the_trials_find_the_behaviour_that_the_simulator_is_known_to_have(station):
    station.remove_cgroups(station.make_cgroups("trial"))  # Half of them need this.
    expected = [
        "2G; after 512M by UUID",
        "yes (total=",
        "yes (total=",
        "yes",
        "6; 28 MiB",
        "kernel: 300 of 3072 MiB, total 3072, free 2772; mps: 300 of 3040 MiB, total 23034",
        "it exits with 5",
        "\n    server get gpu status: Ready",
        "yes; 2G",
        "no",
        "namespace: ",
        "not settled here",
        "yes; 50% to the client and 0% to others",
    ]

    found = [answer for _, answer in answers(station)]

    assert [answer[: len(start)] for answer, start in zip(found, expected, strict=True)] == expected, found
