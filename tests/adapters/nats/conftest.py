import pytest

from tests.harness.cluster import Nats


@pytest.fixture
def nats(tmp_path):
    """One NATS node with two partitions."""
    with Nats(tmp_path, partitions=2) as started:
        yield started


@pytest.fixture
async def cluster(nats):
    async with nats.open(create=True) as opened:
        yield opened
