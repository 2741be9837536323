import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, and the servers under test inherit it.
    os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.support.servers", "tests.support.speech", "tests.support.evals"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("TELECINE_TEST_DATA")):
        pytest.skip("TELECINE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.support.lookalikes import write_lookalike

    return cache(lambda name: write_lookalike(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def published(real_data, tmp_path_factory):
    from tests.support.published import write_published

    return cache(lambda name: write_published(name, real_data, tmp_path_factory.mktemp(name)))
