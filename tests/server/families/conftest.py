from functools import cache

import pytest

from tests.support.family_cases import family_cases
from tests.support.tiny_families import write_family


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def cases(checkpoint, tmp_path_factory):
    return cache(lambda name: family_cases(name, checkpoint(name), tmp_path_factory.mktemp("media")))
