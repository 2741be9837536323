import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, and the servers under test inherit it.
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER_COUNT" in os.environ:
    # Each worker and the servers that it starts keep to their share of the cores. More threads
    # than cores would spend their time waiting for each other.
    _threads = max(1, len(os.sched_getaffinity(0)) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    os.environ["OMP_NUM_THREADS"] = str(_threads)
    torch.set_num_threads(_threads)

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "tests.support.checkpoints",
    "tests.support.evals",
    "tests.support.shared_servers",
    "tests.support.speech",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real videos and published files, which may not be redistributed."""
    if not (folder := os.environ.get("TELECINE_TEST_DATA")):
        pytest.skip("TELECINE_TEST_DATA is not set")
    return Path(folder)
