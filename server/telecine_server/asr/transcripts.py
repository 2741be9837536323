"""Makes each video's transcript once, and keeps it on disk."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from telecine_media.reader import MediaReader
from telecine_server import metrics
from telecine_server.asr.segments import SpeechSegment, dump_segments, load_segments
from telecine_server.asr.windows import windows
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

FOLDER = "transcripts-v1"  # Raise the version when the format or the transcribing changes.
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
        return checkpoint.folder, checkpoint.digest()

    async def _find_or_make(self, key: str, file: MediaFile, weights: Path) -> list[SpeechSegment]:
        if path := self._folder.find(key):
            with suppress(OSError, ValueError):
                found = load_segments(path.read_bytes())
                self._found.inc()
                return found
            self._folder.remove(key)
        async with self._scheduler.reserve_transcription_slot():
            with Stopwatch().stage("transcribe"):
                made = await file.if_unchanged(self._make(file, weights))
        self._made.inc()
        try:
            with self._folder.draft() as draft:
                draft.write_bytes(dump_segments(made))
                self._folder.publish(draft, key)
        except OSError as error:
            log.warning("a transcript is not cached: %s", error)
        return made

    async def _make(self, file: MediaFile, weights: Path) -> list[SpeechSegment]:
        segments: list[SpeechSegment] = []
        loop = asyncio.get_running_loop()
        with self._folder.draft() as path, path.open("rb") as audio:
            await self._reader.audio(file.path, path)
            remaining = windows(audio)

            def transcribe_batch() -> list[SpeechSegment] | None:
                first = next(remaining, None)
                if first is None:
                    return None
                whisper = self._load(weights)
                return whisper.transcribe([first, *islice(remaining, whisper.batch_size - 1)])

            # A batch at a time, so that cancelling stops the work and videos take turns.
            while (batch := await loop.run_in_executor(self._thread, transcribe_batch)) is not None:
                segments += batch
        return segments

    def _load(self, weights: Path) -> "Whisper":
        if not self._whisper:
            from telecine_server.asr.whisper import Whisper

            log.info("loading %s", self._name)
            self._whisper = Whisper(weights, self._device, self._device_bytes)
        return self._whisper
