"""The interface of a video decoder, and the list of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from telecine_server.decode.index import Run, Track

if TYPE_CHECKING:
    import torch

# Upright RGB at stored size, [height, width, 3] of uint8, in host memory or on the GPU.
Frame: TypeAlias = "NDArray[np.uint8] | torch.Tensor"

# In order of preference. Each is imported only when it is wanted.
DECODERS = {
    "nvdec": "telecine_server.decode.pyav.nvdec:NvdecDecoder",
    "pyav": "telecine_server.decode.pyav.cpu:CpuDecoder",
}
# Decodes whatever the others cannot, and is what they are checked against.
REFERENCE = "pyav"


class Decoder(ABC):
    """An instance lives in a worker process. The static methods also run in the server."""

    # Names the colour conversion. It is part of the cache key, so change it with the pixels.
    colour_route: ClassVar[str]

    def __init__(self) -> None:
        self.frames_decoded = 0

    @staticmethod
    @abstractmethod
    def worker_count() -> int: ...

    @staticmethod
    def missing_from_host() -> str | None:
        """What this host lacks for the decoder to run, if anything."""
        return None

    @staticmethod
    def refusal(track: Track) -> str | None:
        """Why the decoder cannot give this track's frames, if it cannot."""
        return None

    @abstractmethod
    def decode(self, path: str, track: Track, run: Run) -> Iterator[Frame]:
        """Yield the run's wanted frames in order, and count all it decodes in `frames_decoded`."""


def decoder_class(name: str) -> type[Decoder]:
    found: type[Decoder] = pkgutil.resolve_name(DECODERS[name])
    return found
