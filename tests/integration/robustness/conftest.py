import pytest

from tests.support.servers import serving


@pytest.fixture(scope="module")
def small_server(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with serving(small_model, "transformers", folder, "--decode-timeout", 2) as server:
        yield server
