import pytest

# Two clusters at once would starve each other's heartbeats on a small machine, so these share one process.
START_RAY = (
    "tests/cluster/",
    "tests/commands/test_datasets.py",
    "tests/commands/test_submit.py",
    "tests/commands/test_train.py",
    "tests/commands/test_walkthrough.py",
    "tests/data/test_s3.py",
    "tests/hosts/",
    "tests/k8s/test_cpu_overlay.py",
    "tests/test_install.py",
    "tests/test_life_in_a_bucket.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(START_RAY):
            item.add_marker(pytest.mark.xdist_group("ray"))
