"""Encodes images as a video, for the decoders' start-up check and the demo's clips."""

from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace
from av.video.stream import VideoStream
from numpy.typing import NDArray

_BT709 = 1  # Its number in ITU-T H.273.


def write_video(
    path: Path,
    images: Iterable[NDArray[np.uint8]],
    fps: int,
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
    options: dict[str, str] | None = None,
    container_options: dict[str, str] | None = None,
    bt709: bool = False,
) -> None:
    """Each image is [height, width, 3] RGB. The file's extension picks the container."""
    with av.open(f"file:{path}", "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        assert isinstance(stream, VideoStream)
        stream.cctx.pix_fmt = pixel_format
        if bt709:
            stream.cctx.colorspace = _BT709
        for number, image in enumerate(images):
            if not number:
                stream.cctx.height, stream.cctx.width = image.shape[:2]
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            if bt709:
                frame = frame.reformat(format=pixel_format, dst_colorspace=Colorspace.ITU709)
            container.mux(stream.encode(frame))
        container.mux(stream.drain())
