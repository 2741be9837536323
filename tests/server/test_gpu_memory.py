import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_server.engine.gpu_memory import divide
from telecine_server.errors import CannotStart

GIB = 2**30


@given(st.integers(16 * GIB, 200 * GIB), st.integers(0, 4 * GIB), st.booleans())
def test_the_shares_add_up_to_what_is_free(total, cache, runs_tower):
    shares = divide(total - 2 * GIB, total, cache, runs_tower)
    assert sum(shares) == total - 2 * GIB
    assert min(shares) >= 0
    assert (shares.cache, shares.tower > 0) == (cache, runs_tower)


def test_too_little_is_refused_with_the_figures():
    with pytest.raises(CannotStart, match=r"5\.0 GiB of free .* tower 2\.5 GiB"):
        divide(5 * GIB, 24 * GIB, GIB, True)
