"""Colour conversion in PyTorch, for frames that are on the GPU."""

import torch

# The red and blue weights of luma, by matrix number (ITU-T H.273). The rest are read as BT.601.
_BT601 = (0.299, 0.114)
_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


def nv12_to_rgb(
    luma: torch.Tensor, chroma: torch.Tensor, matrix: int, full_range: bool
) -> torch.Tensor:
    """[H, W] and [H/2, W/2, 2] to [H, W, 3], repeating chroma samples as swscale does."""
    red, blue = _WEIGHTS.get(matrix, _BT601)
    y, uv = luma.float(), chroma.float() - 128
    if not full_range:
        y, uv = (y - 16) * (255 / 219), uv * (255 / 224)
    u, v = uv.repeat_interleave(2, 0).repeat_interleave(2, 1).unbind(-1)
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    g = (y - red * r - blue * b) / (1 - red - blue)
    return torch.stack([r, g, b], -1).round_().clamp_(0, 255).to(torch.uint8)
