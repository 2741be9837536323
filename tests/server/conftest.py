from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.support.lookalikes import write_lookalike

    return cache(lambda name: write_lookalike(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def published(real_data, tmp_path_factory):
    from tests.support.published import write_published

    return cache(lambda name: write_published(name, real_data, tmp_path_factory.mktemp(name)))
