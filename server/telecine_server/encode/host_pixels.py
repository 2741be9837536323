"""Makes a video's pixels on the CPU, by the very operations that its processor uses."""

from collections.abc import Iterable

import torch
from torchvision.transforms.v2.functional import resize
from transformers.image_utils import pil_torch_interpolation_mapping

from telecine_media.index import Track
from telecine_server.models.pixel_steps import PixelSteps


class HostPixels:
    name = "host"

    def __call__(self, frames: torch.Tensor, track: Track, steps: PixelSteps) -> torch.Tensor:
        """From a stack of upright RGB frames."""
        scale, offset = torch.tensor([steps.scale, steps.offset])[:, :, None, None]
        frames = resized(frames, steps.sizes, steps.resample)
        # On interleaved channels, or mixed dtypes, the same arithmetic is several times slower.
        frames = frames.contiguous().float().mul_(scale).add_(offset)
        height, width = steps.patch
        patches: torch.Tensor = frames.unfold(2, height, height).unfold(3, width, width)
        return patches.flatten(2, 3).transpose(1, 2)


def resized(frames: torch.Tensor, sizes: Iterable[tuple[int, int]], resample: int) -> torch.Tensor:
    """[frames, height, width, 3] in, and channels first out."""
    frames = frames.permute(0, 3, 1, 2)
    for size in sizes:
        frames = resize(frames, size, pil_torch_interpolation_mapping[resample])
    return frames
