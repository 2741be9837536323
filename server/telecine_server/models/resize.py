"""Resizes frames on the CPU, by the same operations as transformers' processors."""

from collections.abc import Iterable

import torch
from torchvision.transforms.v2.functional import resize
from transformers.image_utils import pil_torch_interpolation_mapping


def resize_frames(
    frames: torch.Tensor, sizes: Iterable[tuple[int, int]], resample: int
) -> torch.Tensor:
    """Resizes [frames, height, width, 3] to each size in turn, and returns it channels first."""
    frames = frames.permute(0, 3, 1, 2)
    for size in sizes:
        frames = resize(frames, size, pil_torch_interpolation_mapping[resample])
    return frames
