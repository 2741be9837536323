"""Makes each video's transcript once, and keeps it on disk."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch

from telecine_media.reader import MediaReader
from telecine_server import metrics
from telecine_server.asr.segments import SpeechSegment, dump_segments, load_segments
from telecine_server.asr.voice import voice_probabilities
from telecine_server.asr.windows import plan_windows, read_window, sample_evenly
from telecine_server.errors import CannotStart
from telecine_server.models.checkpoint import Checkpoint, digest
from telecine_server.scheduler import Scheduler
from telecine_server.single_flight import Memo, SingleFlight
from telecine_server.storage.folder import Folder
from telecine_server.storage.media_file import MediaFile
from telecine_server.timing import Stopwatch

if TYPE_CHECKING:
    from telecine_server.asr.whisper import Whisper

log = logging.getLogger(__name__)


FOLDER = "transcripts-v1"  # Raise the version when the format changes.
# Raise this with any change that alters transcripts, such as a new voice detector. It is part of
# the model's digest, so the cache misses and a resumed run does not mix the two kinds.
_METHOD_VERSION = 2
_FOLDER_BYTES = 10**9  # Over ten thousand hours of speech.


@dataclass(frozen=True)
class Transcript:
    """What is said in a video, and the speech model that transcribed it."""

    segments: list[SpeechSegment]
    model: str
    model_digest: str


class Transcripts:
    """Transcribes videos with Whisper, through a cache on disk.

    Nothing is downloaded, loaded or written until the first transcript is asked for.
    """

    def __init__(
        self,
        model: str,
        cache_dir: Path,
        reader: MediaReader,
        scheduler: Scheduler,
        device: torch.device,
        device_bytes: int,
    ) -> None:
        self._name, self._cache_dir, self._reader, self._device = model, cache_dir, reader, device
        self._scheduler, self._device_bytes = scheduler, device_bytes
        self._identities = Memo[tuple[Path, str]](1)
        self._flights = SingleFlight[list[SpeechSegment]]()
        self._thread = ThreadPoolExecutor(1, "speech")
        self._whisper: Whisper | None = None
        self._made, self._found = map(metrics.TRANSCRIPTS.labels, ("made", "disk"))

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self._cache_dir / FOLDER, _FOLDER_BYTES)

    async def get(self, file: MediaFile) -> Transcript:
        weights, model_digest = await self._identities.get(
            self._name, lambda: asyncio.to_thread(self._fetch_model)
        )
        key = f"{digest([file.id, model_digest])}.json"
        async with self._flights.join(
            key, lambda: self._find_or_make(key, file, weights)
        ) as flight:
            segments = await flight.result
        return Transcript(segments, self._name, model_digest)

    def _fetch_model(self) -> tuple[Path, str]:
        checkpoint = Checkpoint(self._name)
        if checkpoint.model_type != "whisper":
            raise CannotStart(f"the server's --speech-model, {self._name}, is not a Whisper model")
        checkpoint.fetch_weights()
        return checkpoint.folder, digest([checkpoint.digest(), _METHOD_VERSION])

    async def _find_or_make(self, key: str, file: MediaFile, weights: Path) -> list[SpeechSegment]:
        if path := self._folder.find(key):
            # A damaged file is replaced below. One that cannot be read just now is not removed.
            with suppress(OSError, ValueError):
                found = load_segments(path.read_bytes())
                self._found.inc()
                return found
        async with self._scheduler.reserve_transcription_slot():
            with Stopwatch().stage("transcribe"):
                made = await file.if_unchanged(self._make(file, weights))
        self._made.inc()
        try:
            with self._folder.draft() as draft:
                draft.write_bytes(dump_segments(made))
                self._folder.publish(draft, key)
        except OSError as error:
            self._folder.warn_cannot_write(error)
        return made

    async def _make(self, file: MediaFile, weights: Path) -> list[SpeechSegment]:
        with self._folder.scratch() as path, path.open("rb") as audio:
            await self._reader.audio(file.path, path)
            blocks = await _collect(voice_probabilities(audio))
            if not blocks:
                return []
            windows = await asyncio.to_thread(plan_windows, np.concatenate(blocks))
            batches = await _collect(self._transcribe(audio, windows, weights), self._thread)
        return sorted(chain.from_iterable(batches), key=lambda segment: segment.start)

    def _transcribe(
        self, audio: BinaryIO, windows: list[range], weights: Path
    ) -> Iterator[list[SpeechSegment]]:
        """Yields each batch's segments. The first batch, from all over, decides the language."""
        if not windows:
            return
        whisper = self._load(weights)
        sampled = sample_evenly(windows, whisper.batch_size)
        batch = [read_window(audio, frames) for frames in sampled]
        language = whisper.detect_language(batch, list(sampled.values()))
        yield whisper.transcribe(batch, language)
        # A batch takes as long as its longest text, so windows of like length go together.
        rest = sorted((frames for frames in windows if frames not in sampled), key=len)
        for at in range(0, len(rest), whisper.batch_size):
            batch = [read_window(audio, frames) for frames in rest[at : at + whisper.batch_size]]
            yield whisper.transcribe(batch, language)

    def _load(self, weights: Path) -> "Whisper":
        if not self._whisper:
            from telecine_server.asr.whisper import Whisper

            log.info("loading %s", self._name)
            self._whisper = Whisper(weights, self._device, self._device_bytes)
        return self._whisper


async def _collect[T](steps: Iterator[T], executor: Executor | None = None) -> list[T]:
    """Runs each step in a thread, so that cancelling stops the work and videos take turns."""
    loop, results = asyncio.get_running_loop(), []
    while (result := await loop.run_in_executor(executor, next, steps, None)) is not None:
        results.append(result)
    return results
