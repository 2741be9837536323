"""Video-MME's questions, or a user's own, as queries."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from telecine._transport.connection import ServerConnection
from telecine.async_client import AsyncClient
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends.connection import Connection
from telecine.evals.backends.model import Model
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.progress import ProgressBar
from telecine.evals.store import RunFolder, RunStopped
from telecine.evals.task import Benchmark
from telecine.evals.tasks.video_mme import prompt, subtitles
from telecine.evals.tasks.video_mme.conditions import (
    TRANSCRIPT,
    WITH,
    conditions_of,
    item_id,
    turns_of,
)
from telecine.evals.tasks.video_mme.dataset import read_dataset
from telecine.evals.tasks.video_mme.entries import Dataset, Entry, Selection
from telecine.evals.tasks.video_mme.extraction import LETTERS
from telecine.evals.tasks.video_mme.own_questions import read_own_questions
from telecine.evals.tasks.video_mme.results import Question, write_results
from telecine.evals.templates import fill
from telecine.types import Message, Query, Sampling, Source, Transcript, Video

MAX_TOKENS = 16
_KEPT_SUBTITLE_FILES = 64


@dataclass(frozen=True)
class Options:
    frames: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    generation: Generation = field(default_factory=lambda: Generation(MAX_TOKENS))
    selection: Selection = field(default_factory=Selection)
    subtitles: str = "without"
    all_subtitles: bool = False
    transcript: bool = False
    speech_server: str | None = None
    blind: bool = False
    choices: bool = False
    rotations: bool = False
    template: str = prompt.QUESTION

    def __post_init__(self) -> None:
        for is_wrong, complaint in [
            (self.choices and self.generation.thinking, "--choices leaves no room for --thinking"),
            (
                self.all_subtitles and self.subtitles == "without",
                "--all-subtitles needs --subtitles with, or both",
            ),
            (self.speech_server and not self.transcript, "--speech-server needs --transcript"),
            (
                self.blind and self.subtitles != "without" and not self.all_subtitles,
                "a blind run has no frames to match subtitles to: add --all-subtitles",
            ),
        ]:
            if is_wrong:
                raise TelecineError(complaint)


def load(data: Path, options: Options) -> Dataset:
    read = read_own_questions if data.is_file() else read_dataset
    select = partial(options.selection.apply, seed=options.generation.seed)
    dataset = read(data, select, needs_videos=options.transcript or not options.blind)
    if options.subtitles != "without" and not any(entry.subtitles for entry in dataset.entries):
        raise TelecineError(f"{data} has no subtitles for these videos: expected .srt files")
    return dataset


class VideoMME(Benchmark):
    def __init__(self, dataset: Dataset, options: Options) -> None:
        self.title, self.data, self._entries = dataset.title, dataset.origin, dataset.entries
        self._options = options
        self._conditions = conditions_of(options.subtitles, options.transcript)
        self._listener: AsyncClient | None = None
        # A video's questions all want its cues at once, and share one reading of them.
        self._cues = lru_cache(_KEPT_SUBTITLE_FILES)(
            lambda file: asyncio.ensure_future(asyncio.to_thread(subtitles.read_cues, file))
        )

    def settings(self) -> dict[str, Any]:
        options = self._options
        questions = "".join(entry.video.model_dump_json() for entry in self._entries)
        flags = "subtitles", "all_subtitles", "transcript", "blind", "choices", "rotations"
        return {
            "benchmark": "video-mme",
            **asdict(options.selection),
            "questions_digest": blake3(questions.encode()).hexdigest(),
            "frames": options.frames,
            **asdict(options.sampling),
            **{name: getattr(options, name) for name in flags},
            **asdict(options.generation),
            "prompt": fill(prompt.SUBTITLES + options.template, letters=prompt.listed_letters(4)),
        }

    async def check(self, connection: Connection) -> None:
        options = self._options
        await connection.check_thinking(options.generation.thinking)
        if options.speech_server:
            listener = AsyncClient(options.speech_server)
            self._listener = await connection.exit_stack.enter_async_context(listener)
            await listener.info()
        elif connection.is_endpoint and options.transcript:
            raise TelecineError("with an endpoint, name a telecine server by --speech-server")
        if connection.is_endpoint and not (options.blind or options.frames or options.sampling.fps):
            raise TelecineError("an endpoint does not pick frames: give --frames or --fps")

    async def groups(self, connection: Connection, folder: RunFolder) -> list[Group]:
        return [self._group(entry, folder) for entry in self._entries]

    async def send_ahead(self, connection: Connection) -> None:
        """Uploads, indexes and transcripts serve every run of a sweep, and would slow the first."""

        async def send(group: Group, replica: str, model: Model) -> None:
            video = group.shown
            assert isinstance(video, Video)
            with suppress(TelecineError):  # The run itself will report it.
                if not connection.is_endpoint:
                    await model.plan(video)
                if self._options.transcript:
                    await self._transcribe(video.source, model)
            progress.advance()

        groups = [
            Group(entry.video.video_id, entry.size_bytes, [], video)
            for entry in self._entries
            if (video := self._video(entry))
        ]
        with ProgressBar(0, len(groups), "videos") as progress:
            await connection.router.run(groups, send, at_once=1)

    async def _transcribe(self, source: Source, model: Model) -> Transcript:
        if not self._listener:
            assert isinstance(model, ServerConnection)
            return await model.transcribe(source)
        try:
            return await self._listener.transcribe(source)
        except RequestError as error:
            # Otherwise the replica that was asking would be taken for lost.
            raise RunStopped(f"--speech-server: {error}") if error.ends_run else error from None

    def _video(self, entry: Entry) -> Video | None:
        if self._options.blind or not entry.file:
            return None
        return Video(entry.file, self._options.frames, **vars(self._options.sampling))

    def _group(self, entry: Entry, folder: RunFolder) -> Group:
        items = []
        for condition in self._conditions:
            for question in entry.video.questions:
                for turns in turns_of(question, self._options.rotations):
                    key = item_id(condition, entry.video, question, turns)
                    asked = prompt.rotated(question, turns)
                    items.append(
                        Item(key, partial(self._query, key, entry, asked, condition, folder))
                    )
        return Group(entry.video.video_id, entry.size_bytes, items, self._video(entry))

    async def _query(
        self,
        key: str,
        entry: Entry,
        question: Question,
        condition: str,
        folder: RunFolder,
        model: Model,
    ) -> Query:
        options, video = self._options, self._video(entry)
        heading, stretch = prompt.SUBTITLES, (options.sampling.start, options.sampling.end)
        lines: Sequence[str] = ()
        if condition == TRANSCRIPT:
            assert entry.file
            heard = await self._transcribe(entry.file, model)
            folder.learn(speech_model_digest=heard.model_digest, speech_model=heard.model)
            heading, lines = prompt.TRANSCRIPT, subtitles.timed_lines(heard, *stretch)
        elif condition == WITH and entry.subtitles:
            cues = await self._cues(entry.subtitles)
            if video and not options.all_subtitles:
                lines = subtitles.lines_at(cues, (await model.plan(video)).timestamps)
            else:
                lines = subtitles.all_lines(cues, *stretch)
        text = prompt.prompt(question, lines, options.template, heading)
        choices = list(LETTERS[: len(question.options)]) if options.choices else []
        return options.generation.query(key, [Message([video, text] if video else text)], choices)

    async def finish(self, folder: RunFolder) -> None:
        for condition in self._conditions:
            videos = [entry.video.model_copy(deep=True) for entry in self._entries]
            for video in videos:
                for question in video.questions:
                    answer = folder.answer(item_id(condition, video, question))
                    question.response = answer.text if answer else ""
            write_results(folder.path / f"results.{condition}.json", videos)
