"""Random weights, and how published checkpoints store theirs."""

import re

import torch
import transformers as hf
from safetensors.torch import save_file


def random_model(config, multimodal=True, end=2, change=lambda model: None):
    """Builds a model with seeded weights, whose greedy answers never pick the `end` token."""
    torch.manual_seed(0)
    loader = hf.AutoModelForImageTextToText if multimodal else hf.AutoModelForCausalLM
    model = loader.from_config(config).float()
    with torch.no_grad():
        # At the usual scale, attention would be even, and positions would hardly matter.
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
                weight.normal_(std=inputs**-0.5)
        model.get_output_embeddings().weight[end] = 0
        change(model)
    return model


def write_qwen_weights(folder, end, change=lambda model: None):
    """Writes weights for the folder's config.json, under Qwen's published names.

    `save_pretrained` would rewrite the config, and so hide faults in reading the published form.
    """
    config = hf.AutoConfig.from_pretrained(folder)
    weights = {}
    for name, weight in random_model(config, end=end, change=change).state_dict().items():
        if config.model_type == "qwen2_5_vl":
            name = re.sub(r"^model\.(?=visual)|language_model\.", "", name)
        if config.model_type == "qwen3_vl_moe" and ".experts." in name:
            weight = weight.transpose(1, 2)
        keeps_dtype = name.endswith("A_log") or not weight.is_floating_point()
        weights[name] = (weight if keeps_dtype else weight.bfloat16()).contiguous()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
        # A tied head would only repeat the last token, so the final norm negates half its output.
        (norm,) = (name for name in weights if name.endswith("model.norm.weight"))
        weights[norm][::2] -= 2
    if getattr(config.text_config, "mtp_num_hidden_layers", 0):
        weights |= _draft_layer(weights, config.text_config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _draft_layer(weights, text):
    """Multi-token prediction's weights, which only speculative decoding reads."""
    last, width = f"model.language_model.layers.{text.num_hidden_layers - 1}.", text.hidden_size
    layer = {
        name.replace(last, "mtp.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith(last)
    }
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    shapes = {"fc": (width, 2 * width)} | dict.fromkeys(norms, (width,))
    return layer | {f"mtp.{name}.weight": torch.ones(shapes[name]).bfloat16() for name in shapes}
