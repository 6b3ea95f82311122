import pytest

from tests.support.cluster import LocalCluster


@pytest.fixture(scope="module")
def shared_cluster():
    with LocalCluster() as cluster:
        yield cluster


@pytest.fixture
def three_nodes(shared_cluster):
    shared_cluster.resize(3)
    return shared_cluster
