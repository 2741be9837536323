"""Resizes frames on any device with the filter that the model's processor uses on the CPU.

torchvision has no Lanczos on a GPU, where transformers would quietly use bicubic instead.
"""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image


def resize(frames: torch.Tensor, size: tuple[int, int], resample: int) -> torch.Tensor:
    """[..., H, W] of uint8 to [..., *size], as two matrix products.

    Like Pillow, it goes across and then down, rounding to 8 bits after each pass.
    """
    height, width = frames.shape[-2:]
    across = frames.float() @ _weights(width, size[1], resample, frames.device).T
    down = _weights(height, size[0], resample, frames.device) @ across.round_().clamp_(0, 255)
    return down.round_().clamp_(0, 255).to(torch.uint8)


@lru_cache(maxsize=16)
def _weights(source: int, target: int, resample: int, device: torch.device) -> torch.Tensor:
    """[target, source]. Resizing is linear, so resizing the identity gives its matrix."""
    identity = Image.fromarray(np.eye(source, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((source, target), resample)), device=device)
