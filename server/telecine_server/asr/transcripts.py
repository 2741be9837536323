"""Makes each video's transcript once, and keeps it on disk."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from google.protobuf import json_format

from telecine_media.reader import MediaReader
from telecine_proto import pb
from telecine_server import metrics
from telecine_server.asr.windows import windows
from telecine_server.errors import CannotStart
from telecine_server.inputs.media_file import MediaFile
from telecine_server.models.checkpoint import Checkpoint, digest
from telecine_server.single_flight import Memo, SingleFlight
from telecine_server.storage.folder import Folder
from telecine_server.timing import Stopwatch

if TYPE_CHECKING:
    from telecine_server.asr.whisper import Whisper

log = logging.getLogger(__name__)

FOLDER = "transcripts-v1"  # Raise the version when the files, or how sound is heard, change.
_FOLDER_BYTES = 10**9  # Over ten thousand hours of speech.
_AT_ONCE = 2  # One video's sound is decoded while another's is heard.


class Transcripts:
    """Nothing is downloaded, loaded or written until the first transcript is asked for."""

    def __init__(
        self,
        model: str,
        cache_dir: Path,
        reader: MediaReader,
        device: torch.device,
        device_bytes: int,
    ) -> None:
        self._name, self._cache_dir, self._reader, self._device = model, cache_dir, reader, device
        self._device_bytes = device_bytes
        self._identities = Memo[tuple[Path, str]](1)
        self._flights = SingleFlight[pb.TranscribeResponse]()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._thread = ThreadPoolExecutor(1, "speech")
        self._whisper: Whisper | None = None
        self._made, self._found = map(metrics.TRANSCRIPTS.labels, ("made", "disk"))

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self._cache_dir / FOLDER, _FOLDER_BYTES)

    async def get(self, file: MediaFile) -> pb.TranscribeResponse:
        weights, model_digest = await self._identities.get(
            self._name, lambda: asyncio.to_thread(self._fetch_model)
        )
        key = f"{digest([file.id, model_digest])}.json"
        async with self._flights.join(key, lambda: self._find_or_make(key, file, weights)) as seat:
            segments = (await seat.result).segments
        return pb.TranscribeResponse(segments=segments, model=self._name, model_digest=model_digest)

    def _fetch_model(self) -> tuple[Path, str]:
        checkpoint = Checkpoint(self._name)
        if checkpoint.model_type != "whisper":
            raise CannotStart(f"the server's --speech-model, {self._name}, is not a Whisper model")
        checkpoint.fetch_weights()
        return checkpoint.folder, checkpoint.digest()

    async def _find_or_make(
        self, key: str, file: MediaFile, weights: Path
    ) -> pb.TranscribeResponse:
        if path := self._folder.find(key):
            with suppress(OSError, ValueError, json_format.ParseError):
                found = json_format.Parse(path.read_bytes(), pb.TranscribeResponse())
                self._found.inc()
                return found
            self._folder.remove(key)
        async with self._turns:
            with Stopwatch().stage("transcribe"):
                made = await file.if_unchanged(self._make(file, weights))
        self._made.inc()
        try:
            with self._folder.draft() as draft:
                draft.write_text(json_format.MessageToJson(made))
                self._folder.publish(draft, key)
        except OSError as error:
            log.warning("a transcript is not cached: %s", error)
        return made

    async def _make(self, file: MediaFile, weights: Path) -> pb.TranscribeResponse:
        transcript, loop = pb.TranscribeResponse(), asyncio.get_running_loop()
        with self._folder.draft() as path, path.open("rb") as sound:
            await self._reader.sound(file.path, path)
            remaining = windows(sound)

            def hear_next() -> list[pb.SpeechSegment] | None:
                if not (first := next(remaining, None)):
                    return None
                whisper = self._load(weights)
                return whisper.hear([first, *islice(remaining, whisper.batch_size - 1)])

            # A batch at a time, so that cancelling stops the work and videos take turns.
            while (heard := await loop.run_in_executor(self._thread, hear_next)) is not None:
                transcript.segments.extend(heard)
        return transcript

    def _load(self, weights: Path) -> "Whisper":
        if not self._whisper:
            from telecine_server.asr.whisper import Whisper

            log.info("loading %s", self._name)
            self._whisper = Whisper(weights, self._device, self._device_bytes)
        return self._whisper
