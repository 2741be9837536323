"""Other decoders, each called as its own documentation suggests. One run is one process."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

# From a path and frame indices to RGB frames of [height, width, 3]. Making one does its imports.
Decode = Callable[[str, list[int]], Sequence[Any]]


def _torchcodec(**options: Any) -> Decode:
    from torchcodec.decoders import VideoDecoder

    def decode(path: str, indices: list[int]) -> Any:
        decoder = VideoDecoder(path, dimension_order="NHWC", **options)
        return decoder.get_frames_at(indices).data

    return decode


def _torchcodec_on_each_core() -> Decode:
    decode_part = _torchcodec(seek_mode="approximate", num_ffmpeg_threads=1)

    def decode(path: str, indices: list[int]) -> list[Any]:
        parts = np.array_split(indices, min(len(os.sched_getaffinity(0)), len(indices)))
        with ThreadPoolExecutor(len(parts)) as pool:
            batches = pool.map(lambda part: decode_part(path, part.tolist()), parts)
            return [frame for batch in batches for frame in batch]

    return decode


def _decord() -> Decode:
    from decord import VideoReader

    return lambda path, indices: VideoReader(path).get_batch(indices).asnumpy()


def _pynvvideocodec() -> Decode:
    import PyNvVideoCodec as nvc
    import torch

    def decode(path: str, indices: list[int]) -> list[Any]:
        decoder = nvc.SimpleDecoder(path, output_color_type=nvc.OutputColorType.RGB)
        return [torch.from_dlpack(frame) for frame in decoder.get_batch_frames_by_index(indices)]

    return decode


CPU_PEERS: dict[str, Callable[[], Decode]] = {
    "torchcodec": partial(_torchcodec, num_ffmpeg_threads=0),  # As transformers calls it.
    "decord": _decord,
    "torchcodec tuned": _torchcodec_on_each_core,
}
GPU_PEERS: dict[str, Callable[[], Decode]] = {
    "torchcodec on CUDA": partial(_torchcodec, device="cuda"),
    "PyNvVideoCodec": _pynvvideocodec,
}


def run(peer: str, path: str, indices: list[int], pictures: str | None) -> dict[str, Any]:
    """With `pictures`, a folder from `telecine frames --out`, it also compares the frames."""
    decode = (CPU_PEERS | GPU_PEERS)[peer]()
    if peer in GPU_PEERS:
        import torch

        decode(path, [0])  # telecine's workers have their CUDA contexts too.
    started = time.perf_counter()
    frames = decode(path, indices)
    if peer in GPU_PEERS:
        torch.cuda.synchronize()
    result: dict[str, Any] = {"seconds": time.perf_counter() - started}
    if pictures:
        result["identical"] = all(
            np.array_equal(frame, Image.open(Path(pictures, f"{index}.png")))
            for index, frame in zip(indices, frames, strict=True)
        )
    return result


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
