"""Partitions, from the simulator's links through discovery to the published slices."""

from collections import defaultdict

import pytest

from e2e import fleet

LAYOUTS = {
    "a100x8": {
        16: [],
        8: [range(8)],
        4: [range(4), range(4, 8)],
        2: [(0, 1), (2, 3), (4, 5), (6, 7)],
    },
    "p16x16": {
        16: [range(16)],
        8: [range(8), range(8, 16)],
        4: [range(4), range(4, 8), range(8, 12), range(12, 16)],
        2: [(0, 3), (1, 2), (4, 7), (5, 6), (8, 11), (9, 10), (12, 15), (13, 14)],
    },
}


def published(profile):
    [piece] = fleet.slices_of("node", profile)
    values = (
        {key: next(iter(value.values())) for key, value in device["attributes"].items()}
        for device in piece["spec"]["devices"]
    )
    return [gpu for gpu in values if gpu["type"] == "gpu"]


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize("profile", LAYOUTS)
def test_partitions_are_exactly_the_wired_groups(profile, size):
    groups = defaultdict(list)
    for gpu in published(profile):
        groups[gpu[f"partition{size}"]].append(gpu)
    shared = [members for members in groups.values() if len(members) > 1]

    assert sorted(sorted(gpu["index"] for gpu in each) for each in shared) == list(
        map(list, LAYOUTS[profile][size])
    )
    for members in shared:
        assert [gpu["rank"] % size for gpu in members] == list(range(size))


def test_first_fit_fills_a_pair_before_it_breaks_another():
    assert [gpu["index"] for gpu in published("p16x16")][:8] == [0, 3, 1, 2, 4, 7, 5, 6]
