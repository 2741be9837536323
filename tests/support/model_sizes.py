"""Configs with the sizes of published models, and no weights."""

import json

_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN3_ROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def _text(hidden, mlp, layers, heads, kv_heads, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 262144,
        "dtype": "bfloat16",
        **more,
    }


def _qwen3_vl(*sizes, model_type="qwen3_vl", **more):
    text = _text(*sizes, head_dim=128, vocab_size=151936, rope_scaling=_QWEN3_ROPE, **more)
    vision = _TOWER | {"out_hidden_size": sizes[0], "deepstack_visual_indexes": [8, 16, 24]}
    return {"model_type": model_type, "text_config": text, "vision_config": vision}


def _qwen3_5(*sizes, value_heads):
    text = _text(*sizes, head_dim=256, vocab_size=248320, full_attention_interval=4)
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    vision = _TOWER | {"out_hidden_size": sizes[0]}
    return {"model_type": "qwen3_5", "text_config": text, "vision_config": vision}


def _qwen2_5_vl(*sizes):
    """Qwen2.5-VL's config has its text settings at the top level."""
    text = _text(*sizes, vocab_size=152064, max_position_embeddings=128000)
    text["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    vision["out_hidden_size"] = sizes[0]
    return {"model_type": "qwen2_5_vl", **text, "vision_config": vision}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

CONFIGS = {
    "Qwen3-VL-8B": _qwen3_vl(4096, 12288, 36, 32, 8),
    "Qwen3-VL-32B": _qwen3_vl(5120, 25600, 64, 64, 8),
    "Qwen3-VL-30B-A3B": _qwen3_vl(2048, 6144, 48, 32, 4, model_type="qwen3_vl_moe", **_EXPERTS),
    "Qwen3.5-9B": _qwen3_5(4096, 12288, 32, 16, 4, value_heads=32),
    "Qwen3.5-27B": _qwen3_5(5120, 17408, 64, 24, 4, value_heads=48),
    "Qwen2.5-VL-7B": _qwen2_5_vl(3584, 18944, 28, 28, 4),
    "Qwen2.5-VL-72B": _qwen2_5_vl(8192, 29568, 80, 64, 8),
}


def write_config(name, folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIGS[name] | {"tie_word_embeddings": False} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder
