"""Makes a video's pixels on the CPU, by the same operations as the model's processor."""

import torch

from telecine_media.index import Track
from telecine_server.core import PixelSteps
from telecine_server.models.resize import resize_frames


class HostPixels:
    """Resizes, scales and cuts frames into patches with torchvision."""

    name = "host"

    def __call__(self, frames: torch.Tensor, track: Track, steps: PixelSteps) -> torch.Tensor:
        """Takes a stack of upright RGB frames."""
        scale, offset = torch.tensor([steps.scale, steps.offset])[:, :, None, None]
        frames = resize_frames(frames, steps.sizes, steps.resample)
        # On interleaved channels, or mixed dtypes, the same arithmetic is several times slower.
        frames = frames.contiguous().float().mul_(scale).add_(offset)
        height, width = steps.patch
        patches: torch.Tensor = frames.unfold(2, height, height).unfold(3, width, width)
        return patches.flatten(2, 3).transpose(1, 2)
