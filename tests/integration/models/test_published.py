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
def test_on_vllm(published, tmp_path):
    model = published("qwen3_vl")
    # Triton's interpreter would run the sampling kernels over the whole real vocabulary.
    with serving(model, "vllm", tmp_path, "--sampler", "vllm") as server:
        assert_parity(server, family_cases("qwen3_vl", model, tmp_path), 0.15)
