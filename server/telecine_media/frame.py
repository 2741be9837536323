"""A decoded frame, and its conversion to RGB."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from telecine_media.index import Track

if TYPE_CHECKING:
    import torch

# uint8, in host memory or on the GPU. Either upright RGB, [height, width, 3], or the Y, Cb and Cr
# planes of the stored picture: [3 * height / 2, width] in 4:2:0, or [3 * height, width] in 4:4:4.
type Frame = NDArray[np.uint8] | torch.Tensor


def as_rgb(frame: Frame, track: Track) -> Frame:
    """Returns upright RGB, on the device that holds the frame. Only planes need torch."""
    if frame.ndim == 3:
        return frame
    import torch

    from telecine_kernels.pixels import Colour, planes_to_rgb

    colour = Colour.of(track.matrix, track.full_range)
    is_444 = len(frame) == 3 * track.stored_height
    return planes_to_rgb(torch.as_tensor(frame)[None], colour, is_444)[0].rot90(track.quarter_turns)


def host_rgb(frame: Frame, track: Track) -> NDArray[np.uint8]:
    """Returns upright RGB, converted on the host so that it takes no GPU memory."""
    rgb = as_rgb(frame if isinstance(frame, np.ndarray) else frame.cpu(), track)
    return rgb if isinstance(rgb, np.ndarray) else rgb.numpy()
