"""Any decoded frame as a picture to look at."""

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends.base import Frame
from telecine_media.index import Track


def as_rgb(frame: Frame, track: Track) -> Frame:
    """Upright RGB, on the device that holds the frame."""
    if frame.ndim == 3:
        return frame
    import torch

    from telecine_kernels.pixels import Colour, planes_to_rgb

    colour = Colour.of(track.matrix, track.full_range)
    is_444 = len(frame) == 3 * track.stored_height
    return planes_to_rgb(torch.as_tensor(frame)[None], colour, is_444)[0].rot90(track.quarter_turns)


def host_rgb(frame: Frame, track: Track) -> NDArray[np.uint8]:
    """It converts on the host, where no share of the GPU's memory limits it."""
    rgb = as_rgb(frame if isinstance(frame, np.ndarray) else frame.cpu(), track)
    return rgb if isinstance(rgb, np.ndarray) else rgb.numpy()
