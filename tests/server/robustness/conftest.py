import pytest

from tests.support.servers import serving
from tests.support.tiny_families import write_family


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Its frames are 56 pixels a side, so nearly all of a request's time is the server's."""
    return write_family("internvl", tmp_path_factory.mktemp("small-model"))


@pytest.fixture(scope="module")
def small_server(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with serving(small_model, "transformers", folder, "--decode-timeout", 2) as server:
        yield server
