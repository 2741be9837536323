"""The `dali` decoder: a batch of keyframe runs at a time, on the GPU or else its CPU back end."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from telecine_server.decode.clip_decoder import ClipDecoder, clip_refusal
from telecine_server.decode.decoder import GPU_WORKERS, Frame, has_nvdec_driver
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.clips import Clip

# DALI returns a batch's frames all at once, so a run with more is decoded in several goes.
_FRAMES_PER_SAMPLE = 16


class DaliDecoder(ClipDecoder):
    name = "dali"
    runs_per_job = GPU_WORKERS

    def __init__(self) -> None:
        super().__init__(has_nvdec_driver())
        self._pipeline: Any = self._build()

    @staticmethod
    def worker_count() -> int:
        return 2  # One cuts clips while the other's batch is on the engines.

    @staticmethod
    def missing_from_host() -> str | None:
        installed = find_spec("nvidia") and find_spec("nvidia.dali")
        return None if installed else "DALI is not installed: install telecine's dali extra"

    @staticmethod
    def refusal(track: Track, on_gpu: bool) -> str | None:
        codecs = ("h264", "hevc", "vp9") if on_gpu else ("vp9",)
        return clip_refusal(track, codecs, on_gpu, any_colours=False)

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types

        pipeline = Pipeline(
            batch_size=self.runs_per_job,
            num_threads=self.runs_per_job if self.on_gpu else 1,
            device_id=0 if self.on_gpu else None,
            prefetch_queue_depth=1,
        )
        with pipeline:
            frames = fn.decoders.video(
                fn.external_source(name="clips", dtype=types.UINT8),
                frames=fn.external_source(name="wanted", dtype=types.INT32),
                device="mixed" if self.on_gpu else "cpu",
                pad_mode="none",  # By default a frame that is not there comes back black.
            )
            pipeline.set_outputs(frames)
        pipeline.build()
        return pipeline

    def decode_clips(self, clips: Sequence[Clip]) -> Iterator[Frame]:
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
                if self.on_gpu:
                    from torch.utils.dlpack import from_dlpack

                    yield from from_dlpack(sample)
                else:
                    yield from np.asarray(sample)
