"""The size of a model's weights, from its architecture built with no data."""

import re
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

_SCALE_BITS = 0.5  # For each weight of under 8 bits, in the scales and zero points of its group.
_IGNORE_LISTS = "ignore", "ignored_layers", "llm_int8_skip_modules", "modules_to_not_convert"


class Weights(NamedTuple):
    """A model's weights in bytes, counting 16 bits for whatever is not quantised."""

    vision: int
    language: int
    quantisable: int  # The part of `language` that vLLM could still quantise as it loads.


def count_weights(config: Any, trust_remote_code: bool) -> Weights:
    has_vision = hasattr(config, "vision_config")
    loader = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    with torch.device("meta"):
        model = loader.from_config(config, trust_remote_code=trust_remote_code)
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    decoder = set(model.get_decoder().parameters())
    quantisation = getattr(config, "quantization_config", None)
    vision = language = quantisable = 0.0
    for name, weight in model.named_parameters():
        if ".ngram_embedding." in name:
            continue  # vLLM keeps Qwen4-Exp's tables in host memory.
        if weight not in decoder and weight not in embeddings:
            vision += 2 * weight.numel()
        elif weight.ndim == 1 or weight in embeddings:
            language += 2 * weight.numel()
        elif quantisation:
            bits = _bits(quantisation, name.removesuffix(".weight"))
            scale_bits = _SCALE_BITS if bits < 8 else 0
            language += weight.numel() * (bits + scale_bits) / 8
        else:
            language += 2 * weight.numel()
            quantisable += 2 * weight.numel()
    return Weights(int(vision), int(language), int(quantisable))


def _bits(quantisation: Mapping[str, Any], layer: str) -> int:
    """A layer's bits per weight. The default is 4, so that no model is wrongly refused."""
    if any(
        _matches(pattern, layer) for key in _IGNORE_LISTS for pattern in quantisation.get(key) or ()
    ):
        return 16
    if groups := quantisation.get("config_groups"):
        for group in groups.values():
            if any(_matches(target, layer) for target in group["targets"]):
                return int((group.get("weights") or {}).get("num_bits", 16))
        if ".experts" not in layer:  # transformers joins the experts, which then have other names.
            return 16
    method = f"{quantisation.get('quant_method')} {quantisation.get('quant_algo')}".lower()
    is_8_bit = "fp8" in method or quantisation.get("load_in_8bit")
    return int(quantisation.get("bits") or (8 if is_8_bit else 4))


def _matches(pattern: str, layer: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), layer))
    return pattern == "Linear" or fnmatch(f".{layer}.", f"*.{pattern}.*")
