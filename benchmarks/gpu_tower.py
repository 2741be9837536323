"""Qwen's vision towers beside transformers' and vLLM's, on random weights at published sizes."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoConfig, AutoModel
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from benchmarks.gpu_kernels import DEVICE, DTYPE, ON_GPU, Figures, milliseconds
from telecine_server.models.attention import choose_attention
from telecine_server.models.qwen3_vl import patch_embed_as_product, plain_forward
from telecine_server.models.qwen_vision import FusedQwenVision
from tests.support.model_sizes import CONFIGS

# Pairs of frames, rows and columns of patches. A video has Qwen3-VL's 12,288 tokens, or nearly.
_GRIDS = {"768 frames": (384, 8, 16), "64 frames": (32, 28, 52), "a 1080p image": (1, 68, 120)}
_TINY = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


@torch.inference_mode()
def qwen_tower(name: str) -> Figures:
    """Each takes its patches on the GPU, and all of them in one call."""
    sizes = dict(CONFIGS[name])
    config = AutoConfig.for_model(sizes.pop("model_type"), **sizes).vision_config
    if not ON_GPU:
        config.update(_TINY)
    module = _transformers_tower(config)
    towers: dict[str, Callable[..., torch.Tensor]] = {
        "telecine": FusedQwenVision(_transformers_tower(config)),
        "transformers": partial(plain_forward, module),
    }
    with _vllm_tower(name, config) as theirs:
        if theirs:
            towers["vllm"] = theirs
        for label, grid in _GRIDS.items() if ON_GPU else [("tiny", (1, 2, 2))]:
            values = 3 * config.temporal_patch_size * config.patch_size**2
            patches = torch.randn(grid[0] * grid[1] * grid[2], values, device=DEVICE, dtype=DTYPE)
            figures = {
                f"{who}_ms": milliseconds(partial(run, patches, *grid))
                for who, run in towers.items()
            }
            yield {"input": label, "attention": module.config._attn_implementation} | figures


def _transformers_tower(config: Any) -> Any:
    is_qwen2_5 = hasattr(config, "fullatt_block_indexes")
    build = Qwen2_5_VisionTransformerPretrainedModel if is_qwen2_5 else AutoModel.from_config
    config._attn_implementation = "sdpa"
    with DEVICE:
        module = build(config).to(DTYPE)
    patch_embed_as_product(module)
    head_size = config.hidden_size // config.num_heads
    module.config._attn_implementation = choose_attention(DEVICE, DTYPE, head_size)
    return module


@contextmanager
def _vllm_tower(name: str, config: Any) -> Iterator[Callable[..., torch.Tensor] | None]:
    if not (ON_GPU and find_spec("vllm")):
        yield None
        return
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer
    from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer
    from vllm.utils.torch_utils import set_default_torch_dtype

    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        with set_default_torch_dtype(DTYPE), DEVICE:
            tower = (Qwen2_5_VisionTransformer if "2.5" in name else Qwen3_VisionTransformer)(
                config
            )
        for label, weight in tower.named_parameters():
            weight.normal_(1 if "norm" in label and "weight" in label else 0, 0.02)
        yield lambda patches, *grid: tower(patches, [list(grid)])
