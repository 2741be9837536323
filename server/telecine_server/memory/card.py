"""A GPU's memory: this host's, or that of any card sold with a given size."""

from typing import NamedTuple

import numpy as np
import torch

GIB = 2**30

# By the size in GB that cards are sold with, the least GiB that CUDA reports for a common one.
# Error correction takes a sixteenth of a T4's, L4's, A10's or L40S's.
SOLD_SIZES = {16: 14.5, 24: 22.0, 32: 31.3, 40: 39.4, 48: 44.4, 80: 79.1, 96: 94.9, 141: 139.7}


class Card(NamedTuple):
    """A GPU's memory, in bytes."""

    total: int
    free: int  # Once the server has its CUDA context.

    @classmethod
    def current(cls) -> "Card":
        free, total = torch.cuda.mem_get_info()
        return cls(total, free)

    @classmethod
    def sold_as(cls, gb: float) -> "Card":
        """Estimates the memory of an idle card that is sold with this many GB."""
        sizes = {0: 0.0, **SOLD_SIZES}
        within = min(gb, max(sizes))
        usable = np.interp(within, list(sizes), list(sizes.values())) + 0.98 * (gb - within)
        total = int(usable * GIB)
        return cls(total, max(total - cls(total, 0).context, 0))

    @property
    def context(self) -> int:
        """One process's CUDA context, which is larger on cards with more multiprocessors."""
        return int(0.3 * GIB + self.total / 128)


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
