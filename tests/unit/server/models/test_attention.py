from itertools import pairwise

import pytest
import torch
from transformers import SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionTransformer

from telecine_server.models.attention import SDPA, VARLEN, choose_attention, register_varlen
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter
from tests.support.media import plain_index
from tests.support.tiny_families import write_family

CPU = torch.device("cpu")


def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale):
    """What flash-attn documents of its function: [tokens, heads, size], attending within bounds."""
    assert cu_seqlens_q.dtype == torch.int32
    assert cu_seqlens_q.equal(cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    parts = []
    for start, stop in pairwise(cu_seqlens_q):
        scores = torch.einsum("qhd,khd->hqk", q[start:stop], k[start:stop])
        weights = (scores * (softmax_scale or q.shape[-1] ** -0.5)).softmax(-1)
        parts.append(torch.einsum("hqk,khd->qhd", weights, v[start:stop]))
    return torch.cat(parts)


def tower_output(attention, device, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = SmolVLMVisionConfig(image_size=64, patch_size=16, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    tower = SmolVLMVisionTransformer._from_config(config)
    tower.config._attn_implementation = attention
    pictures = torch.randn(3, 3, 64, 64).to(device, dtype)
    return tower.to(device, dtype)(pictures).last_hidden_state


def test_the_tower_is_the_same_through_a_variable_length_kernel():
    calls = []
    name = register_varlen(
        lambda *a, **k: calls.append(1) or varlen(*a, **k), CPU, torch.float32, 64
    )
    outputs = [tower_output(attention, CPU, torch.float32) for attention in (name, SDPA)]
    torch.testing.assert_close(*outputs)
    assert len(calls) == 1 + 2  # The check, then each layer.


def test_a_wrong_kernel_is_not_used():
    with pytest.raises(AssertionError):
        register_varlen(lambda q, k, v, **rest: varlen(k, q, v, **rest), CPU, torch.float32, 64)
    assert choose_attention(CPU, torch.bfloat16, 64) == SDPA


@pytest.mark.gpu
def test_flash_attn_itself():
    gpu = torch.device("cuda")
    if choose_attention(gpu, torch.bfloat16, 64) != VARLEN:
        pytest.skip("no flash-attn is installed")
    outputs = [tower_output(attention, gpu, torch.bfloat16) for attention in (VARLEN, SDPA)]
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "internvl"])
def test_each_familys_tower_makes_one_call_a_layer(tmp_path, monkeypatch, name):
    def tokens():
        model = load_adapter(str(tmp_path), CPU, ModelOptions("float32"))
        layout = model.planner.video_layout(plain_index([0, 10, 20, 30]), [0, 1, 2, 3], (160, 192))
        torch.manual_seed(0)
        return model.tower.encode(torch.randn(4, 1, 3, *layout.steps.patch), layout)

    write_family(name, tmp_path)
    expected, calls = tokens(), []
    register_varlen(lambda *a, **k: calls.append(1) or varlen(*a, **k), CPU, torch.float32, 32)
    monkeypatch.setattr("telecine_server.models.tower.choose_attention", lambda *_: VARLEN)
    torch.testing.assert_close(tokens(), expected, atol=1e-4, rtol=0)
    assert len(calls) == 1 + 2
