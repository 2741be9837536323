"""Which number formats the language model and the vision tower run in."""

from typing import Any, NamedTuple

import torch

# These overflow in float16, and vLLM refuses to run them in it.
_NO_FLOAT16 = "gemma2", "gemma3", "gemma3_text", "glm4"


class Precision(NamedTuple):
    language: torch.dtype
    vision: torch.dtype


def configured_dtype(config: Any) -> torch.dtype | None:
    """Looks where vLLM does. Qwen3-VL and Qwen3.5 name theirs only in the text config."""
    parts = config, config.get_text_config(), getattr(config, "vision_config", None)
    return next(filter(None, (getattr(part, "dtype", None) for part in parts)), None)


def choose_precision(
    asked: str, stored: torch.dtype | None, device: torch.device, model_type: str = ""
) -> Precision:
    """`asked` is a dtype's name for both parts, or "auto" to keep the checkpoint's answers.

    Running a float32 checkpoint's language model in bfloat16 moves its choice probabilities by
    several hundredths. float16 there, or bfloat16 in the tower, moves them by a few thousandths.
    """
    if asked != "auto":
        return Precision(getattr(torch, asked), getattr(torch, asked))
    language = stored or torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        # Flash attention takes 16-bit formats only.
        if language == torch.float32 or not has_bfloat16:
            language = torch.float16
        if language == torch.float16 and model_type in _NO_FLOAT16:
            language = torch.bfloat16 if has_bfloat16 else torch.float32
        return Precision(language, torch.bfloat16 if has_bfloat16 else language)
    if not torch.cpu._is_avx512_bf16_supported():
        return Precision(torch.float32, torch.float32)
    return Precision(language if language == torch.bfloat16 else torch.float32, torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
