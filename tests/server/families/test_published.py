"""Published configs, templates and tokenizers, against the processor and plain transformers."""

import pytest

from tests.support.family_cases import assert_parity, family_cases
from tests.support.published import PUBLISHED
from tests.support.servers import serving


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "qwen3_vl" else pytest.mark.full)
        for name in PUBLISHED
    ],
)
def test_on_transformers(published, tmp_path, name):
    with serving(published(name), "transformers", tmp_path, "--dtype", "float32") as server:
        assert_parity(server, family_cases(name, published(name), tmp_path), 1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "qwen2_5_vl"])
def test_on_vllm(published, tmp_path, name):
    # Under Triton's interpreter, the sampling kernels take too long over a real vocabulary.
    with serving(published(name), "vllm", tmp_path, "--sampler", "vllm") as server:
        assert_parity(server, family_cases(name, published(name), tmp_path), 0.15)
