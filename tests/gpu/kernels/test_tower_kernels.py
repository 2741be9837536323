"""The rotary and norm kernels against transformers' and PyTorch's own operations."""

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from telecine_kernels.add_norm import add_norm, add_norm_reference
from telecine_kernels.rotary import rotary, rotary_reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = torch.float32, torch.float16, torch.bfloat16


def sample(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize("run", [rotary, rotary_reference])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("frames", "patches", "heads", "size"), [(1, 1, 1, 4), (3, 100, 16, 72), (2, 7, 3, 80)]
)
def test_rotary_turns_queries_and_keys_and_leaves_values(run, dtype, frames, patches, heads, size):
    torch.manual_seed(patches)
    qkv, angles = sample(dtype, frames, patches, 3, heads, size), 9 * torch.rand(patches, size // 2)
    cos, sin = angles.cos().to(DEVICE), angles.sin().to(DEVICE)
    query, key, value = qkv.flatten(0, 1).clone().unbind(1)
    turned = apply_rotary_pos_emb_vision(query, key, cos.repeat(frames, 2), sin.repeat(frames, 2))
    run(qkv, cos, sin)
    torch.testing.assert_close(qkv.flatten(0, 1), torch.stack([*turned, value], 1))


@pytest.mark.parametrize("run", [add_norm, add_norm_reference])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (300, 1152), (5, 1024)])
def test_add_norm_keeps_the_sum_and_returns_its_norm(run, dtype, has_bias, rows, width):
    torch.manual_seed(rows)
    residual, update = sample(dtype, rows, width) + 3, sample(dtype, rows, width)
    weight, bias = sample(dtype, width), sample(dtype, width) if has_bias else None
    total = residual + update
    if has_bias:
        expected = layer_norm(total.float(), [width], weight.float(), bias.float(), 1e-6)
    else:
        expected = rms_norm(total.float(), [width], weight.float(), 1e-6)
    normed = run(residual, update, weight, bias, 1e-6)
    assert torch.equal(residual, total)
    torch.testing.assert_close(
        normed.float(),
        expected,
        rtol=2 * torch.finfo(dtype).eps,
        atol=1e-2 * torch.finfo(dtype).eps + 1e-5,
    )


def test_tensors_that_a_kernel_would_misread_are_refused():
    strided, table = sample(torch.float32, 4, 8)[:, ::2], sample(torch.float32, 3, 2)
    with pytest.raises(ValueError, match="contiguous"):
        add_norm(strided, strided, strided[0], None, 1e-6)
    with pytest.raises(ValueError, match="each patch"):
        rotary(sample(torch.float32, 1, 2, 3, 1, 4), table, table)
