"""Makes a video's pixels on the GPU: with the fused kernel, or in PyTorch if that fails its check.

The processor's resizes are merged into one, which keeps its filter but not its rounding to 8 bits
in between. torchvision has no Lanczos on a GPU, where transformers would quietly use bicubic.
"""

import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from PIL import Image

from telecine_kernels.pixels import Colour, PixelPlan, pixels, pixels_reference
from telecine_media.index import Track
from telecine_server.core import PixelSteps

log = logging.getLogger(__name__)

_KEPT_PLANS = 16
_FILTER_RADIUS = 4.5  # The widest of any of Pillow's filters.


class DevicePixels:
    """Converts, turns, resizes, scales and cuts frames into patches in one pass."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.plan = lru_cache(_KEPT_PLANS)(self._plan)
        self.name, self._run = "triton", pixels
        try:
            self._check_kernel()
        except Exception as error:
            log.warning("the pixel kernel is left out, and PyTorch used: %s", error)
            self.name, self._run = "torch", pixels_reference

    def __call__(self, frames: torch.Tensor, track: Track, steps: PixelSteps) -> torch.Tensor:
        """Takes a stack of decoded frames, either stored planes or upright RGB."""
        if frames.ndim == 3:
            colour, turns = Colour.of(track.matrix, track.full_range), track.quarter_turns
        else:
            colour, turns = None, 0
        return self._run(frames, self.plan((track.height, track.width), turns, colour, steps))

    def _plan(
        self, upright: tuple[int, int], turns: int, colour: Colour | None, steps: PixelSteps
    ) -> PixelPlan:
        down, across = (
            resize_matrix(lengths, steps.resample, self._device)
            for lengths in zip(upright, *steps.sizes, strict=True)
        )
        affine = torch.tensor([steps.scale, steps.offset], device=self._device)
        return PixelPlan(down, across, turns, colour, affine, steps.patch, self._dtype)

    def _check_kernel(self) -> None:
        """Compares the kernel with its reference, which also compiles both of its forms."""
        steps = PixelSteps(
            ((48, 80),), Image.Resampling.LANCZOS, (1 / 255,) * 3, (0,) * 3, (16, 16)
        )
        random = torch.Generator().manual_seed(0)
        for colour, shape in (Colour.of(1, False), (150, 70)), (None, (100, 70, 3)):
            frames = torch.randint(256, (2, *shape), generator=random).to(self._device, torch.uint8)
            plan = self._plan((70, 100), 1, colour, steps)
            ours, theirs = pixels(frames, plan), pixels_reference(frames, plan)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2 / 255)


def resize_matrix(lengths: Sequence[int], resample: int, device: torch.device) -> torch.Tensor:
    """Returns the matrix, [last, first], that resizes through each of the lengths in turn.

    Resizing is linear, so resizing the identity gives its matrix. That matrix is banded, so columns
    of the identity that lie a band apart never mix, and can be resized as one.
    """
    first, last = lengths[0], lengths[-1]
    reach = sum((_FILTER_RADIUS + 1) * first / min(pair) for pair in pairwise(lengths))
    band = min(2 * math.ceil(reach) + 2, first)
    folded = Image.fromarray(np.eye(band, dtype=np.float32)[np.arange(first) % band])
    for length in lengths[1:]:
        folded = folded.resize((band, length), resample)
    centres = (np.arange(last) + 0.5) * first / last
    starts = np.clip(centres.astype(np.int64) - band // 2, 0, first - band)[:, None]
    columns = starts + (np.arange(band) - starts) % band
    weights = torch.tensor(np.asarray(folded)).to(device)
    return weights.new_zeros(last, first).scatter_(1, torch.tensor(columns).to(device), weights)
