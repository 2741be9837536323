"""The guard in tests/unit/conftest.py."""

import pytest

from tests.support.in_process import in_process, settings_for
from tests.support.servers import serving


def test_a_server_in_a_child_process_fails_the_test(tmp_path):
    refused = pytest.raises(pytest.fail.Exception, match="may not start a model server")
    with refused, serving("any-model", "transformers", tmp_path):
        pass


async def test_a_real_engine_in_this_process_fails_the_test(small_model, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="may not start a model server"):
        async with in_process(settings_for(small_model, tmp_path, decoder="pyav")):
            pass
