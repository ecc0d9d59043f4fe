import pytest

from tests.claims import stage as stages


@pytest.fixture(scope="module")
def shared_stage():
    with stages.running() as running:
        yield running


@pytest.fixture
def stage(shared_stage):
    shared_stage.reset()
    return shared_stage
