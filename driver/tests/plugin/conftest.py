import pytest

from tests.plugin import running


@pytest.fixture
def machine():
    with running.machine() as made:
        yield made


@pytest.fixture
def api(machine):
    return machine[0]


@pytest.fixture
def make(machine):
    return machine[1]
