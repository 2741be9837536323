"""The estimate of a KV cache agrees with what vLLM itself fits in it."""

import json
import os

import pytest

from telecine_server.memory.card import GIB
from telecine_server.memory.footprint import Batch
from telecine_server.memory.startup import estimate
from telecine_server.models.checkpoint import Checkpoint
from tests.support.lookalikes import write_lookalike
from tests.support.servers import serving
from tests.support.weights import write_qwen_weights

# Qwen3.5-9B's attention, on a narrow model.
ATTENTION = {
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}


@pytest.mark.full
def test_a_hybrid_models_context(tmp_path):
    model = write_lookalike("qwen3_5", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= ATTENTION
    config["text_config"]["rope_parameters"]["mrope_section"] = [22, 21, 21]
    (model / "config.json").write_text(json.dumps(config))
    needs = estimate(Checkpoint(str(write_qwen_weights(model, end=2))), runs_tower=True)

    env = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "TRITON_INTERPRET": "0"}
    option = "--vllm-option", f"kv_cache_memory_bytes={GIB}"  # For a GPU.
    with serving(model, "vllm", tmp_path, *option, env=env) as server:
        fitted = server.client.info().max_model_len
    assert fitted < 0.9 * GIB / needs.kv_per_token  # The linear states take their part.
    assert 0.95 * fitted <= needs.tokens_in(GIB, Batch(2048, 8)) <= fitted
