import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.model import partition
from aliquot.model.errors import AliquotError
from aliquot.model.gpu import Gpu


def address(index):
    return f"0000:{index:02x}:00.0"


def machine(count, links=(), switches=None):
    ends = [*links, *((b, a) for a, b in links)]
    return [
        Gpu(
            f"GPU-{i}",
            address(i),
            i,
            i,
            nvlink_peers=tuple(address(b) for a, b in ends if a == i),
            pci_ancestors=("pci0000:00", switches[i]) if switches else (),
        )
        for i in range(count)
    ]


def pairs(gpus):
    index = {gpu.name: gpu.index for gpu in gpus}
    return [[index[name] for name in group] for group in partition.derive(gpus)[2]]


def test_nvlink_decides_before_pcie_and_pcie_before_the_address():
    assert pairs(machine(4, [(0, 2), (1, 3)], "abba")) == [[0, 2], [1, 3]]
    assert pairs(machine(4, [], "abba")) == [[0, 3], [1, 2]]
    assert pairs(machine(4)) == [[0, 1], [2, 3]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 17), st.lists(st.tuples(st.integers(0, 16), st.integers(0, 16)), max_size=30))
def test_on_any_wiring_partitions_nest_and_ranks_pick_one_of_each(count, links):
    gpus = machine(count, links)
    groups = partition.derive(gpus)
    places = partition.positions([gpu.name for gpu in gpus], groups)

    partition.validate(groups)
    for size in partition.SIZES:
        for group in groups[size]:
            assert sorted(places[name].rank % size for name in group) == list(range(size))
        # Each partition, and each GPU outside one, has a value of its own.
        assert len({place.partitions[size] for place in places.values()}) == count - len(groups[size]) * (
            size - 1
        )


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({2: [("0", "0")]}, "must list 2 different GPUs"),
        ({4: [("0", "1", "2")]}, "must list 4 different GPUs"),
        ({2: [("0", "1"), ("1", "2")]}, "overlap"),
        ({2: [("3", "4")], 4: [("0", "1", "2", "3")]}, "straddles"),
    ],
)
def test_a_bad_table_is_explained(groups, message):
    with pytest.raises(AliquotError, match=message):
        partition.validate(groups)
