"""The `dali` decoder: YCbCr frames on the GPU, or else RGB from its CPU back end."""

import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from telecine_media.backends.base import NeedsRestart
from telecine_media.backends.clip_decoder import ClipDecoder
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame, GpuInfo, Plane, surface_bytes
from telecine_media.backends.pyav.clips import Clip
from telecine_media.index import Track

# DALI returns a batch's frames all at once, so a run with more is decoded as several samples.
_FRAMES_PER_SAMPLE = 16
_BT601_MATRICES = (2, 5, 6)  # Unset, BT.470 BG and SMPTE 170M.
# In surfaces: a hardware decoder, and the 14 or so YCbCr frames that a reader buffers.
_DECODER_SURFACES, _READER_SURFACES = 22, 28
_READ_AHEAD_FRAMES = 4


class _CachedDaliDecoder(NamedTuple):
    """A hardware decoder in DALI's own cache, which frees none until it holds 100."""

    cost: int

    def close(self) -> None:
        raise NeedsRestart("the hardware decoders that it keeps have filled its GPU memory")


class DaliDecoder(ClipDecoder):
    """Decodes with NVIDIA DALI: its video reader on the GPU, and its video decoder on the CPU."""

    name = "dali"
    runs_per_job = 7
    cpu_codecs = ("vp9",)
    gpu_codecs = "h264", "hevc", "vp9"
    gpu_layout = "ycbcr"
    gpu_surfaces = _DECODER_SURFACES + _READER_SURFACES
    # DALI caches a hardware decoder by the shown size, but looks one up by the coded size.
    uncrops_on_gpu = True

    def __init__(self, gpu_cache: DecoderCache | None = None) -> None:
        import nvidia.dali  # noqa: F401  (It takes seconds, which no request should wait for.)

        super().__init__(gpu_cache)
        self._pipeline: Any = None

    @staticmethod
    def worker_count(cores: int) -> int:
        return 2

    @staticmethod
    def missing_from_host() -> str | None:
        installed = find_spec("nvidia") and find_spec("nvidia.dali")
        return None if installed else "DALI is not installed: install telecine's dali extra"

    @classmethod
    def why_unsupported(cls, track: Track, gpu: GpuInfo | None) -> str | None:
        if reason := super().why_unsupported(track, gpu):
            return reason
        # Converting back would not do: saturated colours have been clipped by then.
        if not gpu and (track.matrix not in _BT601_MATRICES or track.full_range):
            return "on the CPU gives right colours only for limited-range BT.601, which this is not"
        return None

    def close_idle(self) -> None:
        super().close_idle()
        if self._sources.is_empty:
            self._pipeline = None  # Its buffers never shrink.

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types

        pipeline = Pipeline(self.runs_per_job, 1, device_id=None, prefetch_queue_depth=1)
        with pipeline:
            frames = fn.decoders.video(
                fn.external_source(name="clips", dtype=types.UINT8),
                frames=fn.external_source(name="wanted", dtype=types.INT32),
                device="cpu",
                pad_mode="none",  # By default a frame that is not there comes back black.
            )
            pipeline.set_outputs(frames)
        pipeline.build()
        return pipeline

    def decode_on_cpu(self, clips: Sequence[Clip]) -> Iterator[NDArray[np.uint8]]:
        samples = [
            (
                np.frombuffer(clip.data, np.uint8),
                np.array(clip.wanted[at : at + _FRAMES_PER_SAMPLE], np.int32),
            )
            for clip in clips
            for at in range(0, len(clip.wanted), _FRAMES_PER_SAMPLE)
        ]
        for at in range(0, len(samples), self.runs_per_job):
            data, wanted = zip(*samples[at : at + self.runs_per_job], strict=True)
            # A pipeline that has failed stays failed, so it is kept only after a success.
            pipeline, self._pipeline = self._pipeline or self._build(), None
            (batch,) = pipeline.run(clips=list(data), wanted=list(wanted))
            self._pipeline = pipeline
            for sample in batch:
                yield from np.asarray(sample)

    def decode_on_gpu(self, clip: Clip, track: Track) -> Iterator[DeviceFrame]:
        from nvidia.dali import backend

        assert self.gpu_cache
        is_reused = all(side % 16 == 0 for side in clip.size)
        key = (track.codec, clip.size) if is_reused else object()
        kept = _CachedDaliDecoder(_DECODER_SURFACES * surface_bytes(track))
        scratch, failure = _READER_SURFACES * surface_bytes(track), None
        height, width = track.stored_height, track.stored_width
        with self.gpu_cache.use(key, lambda: kept, kept.cost, scratch):
            try:
                for sample in read_clip(clip, on_gpu=True):
                    self.check_shape(sample.shape()[1:], clip.size)
                    shown = Plane(sample.data_ptr(), 3 * clip.size[1], 3 * width, height)
                    yield DeviceFrame("ycbcr", height, width, [shown], self.stream)
            except (RuntimeError, OSError) as error:
                failure = error  # DALI keeps the decoder of a failed clip too.
        backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]
        if failure:
            raise failure


def read_clip(clip: Clip, on_gpu: bool) -> Iterator[Any]:
    """Yields each wanted frame as a tensor of [1, height, width, 3].

    Frames are YCbCr on the GPU, where only DALI's reader gives that, and RGB on the CPU.
    """
    from nvidia.dali import Pipeline, fn, types

    # DALI remembers each file's index by its path, so no path may be used twice.
    with tempfile.TemporaryDirectory(prefix="telecine-clip-") as folder:
        path, listing = Path(folder, "clip.mp4"), Path(folder, "frames.txt")
        path.write_bytes(clip.data)
        # The reader runs ahead of what is taken from it, and frame 0 is the cheapest to waste.
        frames = clip.wanted + [0] * _READ_AHEAD_FRAMES
        listing.write_text("".join(f"{path} 0 {frame} {frame + 1}\n" for frame in frames))
        pipeline = Pipeline(1, 1, device_id=0 if on_gpu else None, prefetch_queue_depth=1)
        with pipeline:
            video_and_label: Any = fn.experimental.readers.video(
                device="gpu" if on_gpu else "cpu",
                image_type=types.YCbCr if on_gpu else types.RGB,
                file_list=str(listing),
                file_list_format="frames",
                file_list_include_end=False,
                sequence_length=1,
            )
            pipeline.set_outputs(video_and_label[0])
        pipeline.build()
        # DALI skips frames that it cannot find, and later ones would take their places.
        if list(pipeline.epoch_size().values()) != [len(frames)]:
            raise RuntimeError("it does not find every frame")
        for _ in clip.wanted:
            (batch,) = pipeline.run()
            yield batch[0]
