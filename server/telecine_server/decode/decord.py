"""The `decord` decoder: on the GPU if it was built with CUDA, and otherwise on the CPU."""

import io
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from telecine_server.decode.clip_decoder import ClipDecoder, clip_refusal
from telecine_server.decode.decoder import GPU_WORKERS, Decoder, Frame, has_nvdec_driver
from telecine_server.decode.index import Track
from telecine_server.decode.pyav.clips import Clip


class DecordDecoder(ClipDecoder):
    name = "decord"

    def __init__(self) -> None:
        import decord

        super().__init__(has_nvdec_driver() and bool(decord.gpu(0).exist))

    @staticmethod
    def worker_count() -> int:
        return min(Decoder.worker_count(), GPU_WORKERS)

    @staticmethod
    def missing_from_host() -> str | None:
        installed = find_spec("decord")
        return None if installed else "decord is not installed: install telecine's decord extra"

    @staticmethod
    def refusal(track: Track, on_gpu: bool) -> str | None:
        codecs = ("h264", "hevc") if on_gpu else ("h264", "hevc", "vp9", "mpeg4")
        return clip_refusal(track, codecs, on_gpu, any_colours=not on_gpu)

    def decode_clips(self, clips: Sequence[Clip]) -> Iterator[Frame]:
        import decord

        device = decord.gpu(0) if self.on_gpu else decord.cpu(0)
        for clip in clips:
            try:
                # By default it repeats the last frame in place of one that it cannot decode.
                reader = decord.VideoReader(
                    io.BytesIO(clip.data), device, num_threads=1, fault_tol=0
                )
                position = 0
                for wanted in clip.wanted:
                    if wanted > position:
                        reader.skip_frames(wanted - position)
                    frame, position = reader.next(), wanted + 1
                    if self.on_gpu:
                        from torch.utils.dlpack import from_dlpack

                        yield from_dlpack(frame.to_dlpack())
                    else:
                        yield frame.asnumpy()
            except (decord.DECORDError, decord.DECORDLimitReachedError, StopIteration) as error:
                raise RuntimeError(str(error)) from error
