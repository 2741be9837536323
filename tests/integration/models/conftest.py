from functools import cache

import pytest

from tests.support.family_cases import family_cases
from tests.support.servers import serving


@pytest.fixture(params=["checkpoint", "published"])
def either(request):
    """The generated checkpoints, and then those with published settings."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def cases(checkpoint, tmp_path_factory):
    return cache(
        lambda name: family_cases(name, checkpoint(name), tmp_path_factory.mktemp("media"))
    )


@pytest.fixture(scope="session")
def hybrid_server(checkpoint, tmp_path_factory):
    with serving(checkpoint("qwen3_5"), "vllm", tmp_path_factory.mktemp("hybrid")) as server:
        yield server


@pytest.fixture(scope="session")
def cramped_server(checkpoint, tmp_path_factory):
    """It prefills 256 tokens a step, and its KV cache holds some 2,300."""
    options = "--dtype", "float32", "--max-model-len", 2048
    for option in "max_num_batched_tokens=256", "num_gpu_blocks_override=73":
        options += "--vllm-option", option
    folder = tmp_path_factory.mktemp("cramped")
    with serving(checkpoint("qwen3_vl"), "vllm", folder, *options) as server:
        yield server
