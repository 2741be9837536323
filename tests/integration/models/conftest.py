from functools import cache

import pytest

from tests.support.family_cases import family_cases


@pytest.fixture(params=["checkpoint", "published"])
def either(request):
    """The generated checkpoints, and then those with published settings."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def cases(checkpoint, tmp_path_factory):
    return cache(
        lambda name: family_cases(name, checkpoint(name), tmp_path_factory.mktemp("media"))
    )
