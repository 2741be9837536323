"""Servers that tests share, and the order of tests that lets each start only once.

The four large servers take gigabytes and up to half a minute to start. The tests that use one are
put in a group, which runs in one pytest-xdist worker without a break, and the server stops when
its group ends. Every other test is grouped with its file.
"""

from contextlib import ExitStack

import pytest

from tests.support.servers import serving
from tests.support.tiny_model import REAL_MODEL

# The real model's tokens take 74 kB a frame, or twice that in float32. With these budgets a few
# three-frame videos push an older one down a tier.
TIER_BYTES = {"device": 500_000, "host": 920_000}
_SMALL_TIERS = [f"--{tier}-cache-gb={size / 1e9}" for tier, size in TIER_BYTES.items()]

# The group of each fixture. Groups start in this order, the longest first.
_GROUPS = {
    "start_vllm_server": "smolvlm",
    "vllm_server": "smolvlm",
    "transformers_server": "smolvlm",
    "cramped_server": "cramped",
    "hybrid_server": "hybrid",
}


class ServerPool:
    """The large servers that are running in this worker."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._folders = {}
        self._servers = {}
        self._exits = ExitStack()

    def get(self, name, model, engine, *options):
        """Returns the named server. One that has ended starts again on the same cache folder."""
        if name not in self._folders:
            self._folders[name] = self._tmp_path_factory.mktemp(name)
        if name not in self._servers or self._servers[name].process.poll() is not None:
            starting = serving(model, engine, self._folders[name], *options)
            self._servers[name] = self._exits.enter_context(starting)
        return self._servers[name]

    def stop_all(self):
        self._folders.clear()
        self._servers.clear()
        self._exits.close()


_POOL = pytest.StashKey[ServerPool]()


def _server_group(item):
    """The group of the large server that a test names as an argument or a parameter, if any."""
    names = list(item.fixturenames)
    if hasattr(item, "callspec"):
        names += [value for value in item.callspec.params.values() if isinstance(value, str)]
    for fixture, group in _GROUPS.items():
        if fixture in names:
            return group
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    groups = [*dict.fromkeys(_GROUPS.values()), None]

    def position(item):
        stops_server = item.get_closest_marker("stops_server") is not None
        return groups.index(_server_group(item)), stops_server

    items.sort(key=position)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if not item.get_closest_marker("xdist_group"):
                file = item.nodeid.partition("::")[0]
                item.add_marker(pytest.mark.xdist_group(_server_group(item) or file))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        group_goes_on = nextitem is not None and _server_group(nextitem) == _server_group(item)
        if _POOL in item.config.stash and not group_goes_on:
            item.config.stash[_POOL].stop_all()


@pytest.fixture
def server_pool(request, tmp_path_factory):
    if not _server_group(request.node):
        pytest.fail("name the shared server as an argument or a parameter, to join its group")
    if _POOL not in request.config.stash:
        request.config.stash[_POOL] = pool = ServerPool(tmp_path_factory)
        request.config.add_cleanup(pool.stop_all)  # For a run that is interrupted.
    return request.config.stash[_POOL]


@pytest.fixture
def start_vllm_server(server_pool):
    """A function that returns `vllm_server`, and starts it again if the test has killed it."""
    return lambda: server_pool.get("vllm", REAL_MODEL, "vllm", *_SMALL_TIERS)


@pytest.fixture
def vllm_server(start_vllm_server):
    """SmolVLM2 with its real weights, on vLLM."""
    return start_vllm_server()


@pytest.fixture
def transformers_server(server_pool):
    """SmolVLM2 with its real weights, on the reference engine."""
    return server_pool.get("transformers", REAL_MODEL, "transformers", *_SMALL_TIERS)


@pytest.fixture(params=["vllm", "transformers"])
def server(request, start_vllm_server):
    """SmolVLM2 on each engine in turn."""
    if request.param == "vllm":
        return start_vllm_server()
    return request.getfixturevalue("transformers_server")


@pytest.fixture
def hybrid_server(server_pool, checkpoint):
    """A tiny Qwen3.5, which has linear attention, on vLLM."""
    return server_pool.get("hybrid", checkpoint("qwen3_5"), "vllm")


@pytest.fixture
def cramped_server(server_pool, checkpoint):
    """A tiny Qwen3-VL on vLLM. It prefills 256 tokens a step, and its KV cache holds some 2,300."""
    options = ["--dtype", "float32", "--max-model-len", 2048, "--drain-seconds", 60]
    options += ["--vllm-option", "max_num_batched_tokens=256"]
    options += ["--vllm-option", "num_gpu_blocks_override=73"]
    return server_pool.get("cramped", checkpoint("qwen3_vl"), "vllm", *options)


@pytest.fixture(scope="session")
def tiny_server(tiny_model, tmp_path_factory):
    """A small server for tests of everything around the model. Each worker has its own."""
    with serving(tiny_model, "transformers", tmp_path_factory.mktemp("tiny")) as server:
        yield server
