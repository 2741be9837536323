"""What a model's video processor does to an upright RGB frame."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PixelSteps:
    sizes: tuple[tuple[int, int], ...]  # The height and width after each resize.
    resample: int  # Pillow's number for the filter.
    # Each channel's level, from 0 to 255, is then multiplied by its scale and has its offset added.
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    patch: tuple[int, int]  # The tower takes [frames, patches, 3, *patch].
