"""The base of every multiple-choice video benchmark."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from async_lru import alru_cache
from pydantic import TypeAdapter

from telecine._transport.connection import ServerConnection
from telecine.async_client import AsyncClient
from telecine.errors import RequestError, TelecineError
from telecine.evals.backends.connection import Connection
from telecine.evals.backends.model import Model
from telecine.evals.files import File, digest, read_json, write_json
from telecine.evals.group import Group, Inputs, Item
from telecine.evals.multiple_choice import prompt, subtitles
from telecine.evals.multiple_choice.answers import strict_letter
from telecine.evals.multiple_choice.options import Options
from telecine.evals.multiple_choice.questions import (
    Dataset,
    Entry,
    Question,
    Select,
    check_found,
)
from telecine.evals.multiple_choice.scoring import (
    TRANSCRIPT,
    WITH,
    conditions_of,
    item_id,
    score_answers,
    turns_of,
)
from telecine.evals.multiple_choice.subtitles import Cue
from telecine.evals.progress import ProgressBar
from telecine.evals.scoring import Scorecard
from telecine.evals.store import Run, RunFolder, RunStopped
from telecine.evals.task import Benchmark
from telecine.evals.templates import fill, read_template
from telecine.options import record
from telecine.types import Message, Query, Source, Transcript, Video

_CACHED_SUBTITLE_FILES = 64
_QUESTIONS = TypeAdapter(list[Question])


@dataclass(frozen=True)
class Context:
    """What a model is shown with a question, under one condition."""

    video: Video | None  # None in a blind run.
    cues: Sequence[Cue] = ()  # The subtitles or the transcript, in order.
    heading: str = prompt.SUBTITLES  # Says which of the two they are.
    frame_times: Sequence[float] = ()  # In seconds, if the cues were matched to the frames.


class MultipleChoiceBenchmark(Benchmark):
    """A benchmark of multiple-choice questions about videos.

    A subclass writes `load`, and overrides `prompt`, `parse` and `aggregate` where its protocol
    differs. It gets selection, subtitles, transcripts, rotations, sweeps and reports from here.
    """

    options_type: ClassVar[type[Options]] = Options
    outputs: ClassVar[Sequence[str]] = ("questions.json",)
    max_tokens: ClassVar[int] = 16
    template: str = prompt.TEMPLATE

    # A benchmark's protocol.

    @abstractmethod
    def load(self, data: Path, select: Select, needs_videos: bool) -> Dataset:
        """Reads the questions, keeps those that `select` returns, and finds their files."""

    def prompt(self, question: Question, context: Context) -> list[Message]:
        """The messages that ask a question. The video goes first, to share its prefill."""
        lines = [cue.text for cue in context.cues]
        text = prompt.prompt_text(question, lines, self.template, context.heading)
        return [Message([context.video, text] if context.video else text)]

    @staticmethod
    def parse(response: str, options: Sequence[str]) -> str:
        """The letter that a response chose, or "" if it chose none."""
        return strict_letter(response, options)

    @classmethod
    def aggregate(cls, scorecard: Scorecard, questions: Sequence[Question]) -> Scorecard:
        """Adds the benchmark's own metrics and tables to a scorecard of strict accuracy."""
        return scorecard

    # File formats, for a benchmark that has its own.

    @staticmethod
    def read_subtitles(file: File) -> list[Cue]:
        return subtitles.read_srt(file)

    def questions_digest(self) -> str:
        return digest([asdict(question) for question in self.dataset.questions])

    async def finish(self, folder: RunFolder) -> None:
        """Saves the questions, so that the run can be scored without its data."""
        saved = _QUESTIONS.dump_python(self.dataset.questions, mode="json")
        write_json(folder.path / "questions.json", saved)

    @classmethod
    def saved_questions(cls, run: Run, conditions: Sequence[str]) -> list[Question]:
        """Reads what `finish` wrote."""
        return read_json(run.finished_file("questions.json"), _QUESTIONS, "a run's questions")

    # The rest is the same for every benchmark.

    def __init__(self, data: Path, options: Options) -> None:
        generation = options.generation.with_default_length(self.max_tokens)
        self.options = replace(options, generation=generation)
        self.conditions = conditions_of(options.subtitles, options.transcript)
        self.target = options.run.target(options.model.servers, options.model.endpoint)
        self.preview_frames = options.run.preview_frames
        if options.prompt:
            self.template = read_template(options.prompt, ["question", "options"])
        self.dataset = self._load_and_check(data)
        self.title, self.origin = self.dataset.title, self.dataset.origin
        self._speech_client: AsyncClient | None = None

    def _load_and_check(self, data: Path) -> Dataset:
        options = self.options
        select = partial(options.selection.apply, seed=options.generation.seed)
        needs_videos = options.transcript or not options.blind
        dataset = self.load(data, select, needs_videos)
        if needs_videos:
            missing = [entry.video_id for entry in dataset.entries if not entry.file]
            check_found(data, missing, len(dataset.entries))
        if WITH in self.conditions and not any(entry.subtitles for entry in dataset.entries):
            raise TelecineError(f"{data} has no subtitles for these videos: expected .srt files")
        return dataset

    def with_frames(self, count: int) -> Self:
        """The benchmark for one run of a sweep."""
        single = copy(self)
        sampling = replace(self.options.sampling, frames=count)
        single.options = replace(self.options, sampling=sampling, sweep=())
        return single

    def settings(self) -> dict[str, Any]:
        return {
            **record(self.options),
            "questions_digest": self.questions_digest(),
            "prompt": fill(prompt.SUBTITLES + self.template, letters=prompt.listed_letters(4)),
        }

    async def check(self, connection: Connection) -> None:
        options = self.options
        await connection.check_thinking(options.generation.thinking)
        if options.speech_server:
            client = AsyncClient(options.speech_server)
            self._speech_client = await connection.exit_stack.enter_async_context(client)
            await client.info()
        elif connection.is_endpoint and options.transcript:
            raise TelecineError("with an endpoint, name a telecine server by --speech-server")
        has_frame_count = options.sampling.frames or options.sampling.fps
        if connection.is_endpoint and not (options.blind or has_frame_count):
            raise TelecineError("an endpoint does not pick frames: give --frames or --fps")

    async def groups(self, connection: Connection, folder: RunFolder) -> list[Group]:
        # A video's questions all want its subtitles at once, and share one reading of them.
        self._cached_subtitles = alru_cache(_CACHED_SUBTITLE_FILES)(self._load_subtitles)
        if "speech_model_digest" in folder.settings:
            await self._check_speech_model(connection, folder)
        return [self._group(entry, folder) for entry in self.dataset.entries]

    async def _check_speech_model(self, connection: Connection, folder: RunFolder) -> None:
        """Refuses to resume with another speech model, before any answer is withdrawn.

        Before answers had inputs, the same model made other transcripts. Those are asked again.
        """
        file = min(self.dataset.entries, key=lambda entry: entry.size_bytes).file
        assert file
        try:
            transcript = await connection.router.call([file], partial(self._transcribe, file))
        except RequestError:
            return  # The questions will report it, and check the model too.
        heard = [r for r in folder.history if r.answer and f"{TRANSCRIPT}/" in r.id]
        is_old = bool(heard) and not any(map(folder.inputs_of, heard))
        is_same_model = transcript.model == folder.setting("speech_model")
        now = {"speech_model_digest": transcript.model_digest}
        if is_old and is_same_model and folder.changed_settings(now):
            for each in heard:
                folder.withdraw(each.id, ["transcript"])
            folder.replace_settings(now)
        folder.require_settings(**now)

    @classmethod
    def score(cls, run: Run) -> Scorecard:
        conditions = conditions_of(run.setting("subtitles"), run.setting("transcript"))
        questions = cls.saved_questions(run, conditions)
        return cls.aggregate(score_answers(run, conditions, questions, cls.parse), questions)

    async def warm_up(self, connection: Connection) -> None:
        """Uploads, indexes and transcribes the videos, which only a sweep's first run would do."""

        async def prepare(group: Group, replica: str, model: Model) -> None:
            video = group.shown
            assert isinstance(video, Video)
            with suppress(TelecineError):  # The run itself will report it.
                if not connection.is_endpoint:
                    await model.plan(video)
                if self.options.transcript:
                    await self._transcribe(video.source, model)
            progress.advance()

        groups = [
            Group(entry.video_id, entry.size_bytes, [], self._video(entry))
            for entry in self.dataset.entries
        ]
        with ProgressBar(0, len(groups), "videos") as progress:
            await connection.router.run(groups, prepare, at_once=1)

    def _video(self, entry: Entry) -> Video | None:
        if self.options.blind or not entry.file:
            return None
        return self.options.sampling.video(entry.file)

    def _group(self, entry: Entry, folder: RunFolder) -> Group:
        async def query(key: str, question: Question, condition: str, model: Model) -> Query:
            context = await self._context(entry, condition, folder, model)
            choices = list(question.letters) if self.options.choices else []
            return self.options.generation.query(key, self.prompt(question, context), choices)

        items = []
        for condition in self.conditions:
            for question in entry.questions:
                for turns in turns_of(question, self.options.rotations):
                    key, asked = item_id(condition, question, turns), question.rotated(turns)
                    make_query = partial(query, key, asked, condition)
                    inputs = self._inputs(key, asked, entry, condition)
                    items.append(Item(key, make_query, inputs, condition == TRANSCRIPT))
        return Group(entry.video_id, entry.size_bytes, items, self._video(entry))

    def _inputs(self, key: str, question: Question, entry: Entry, condition: str) -> Inputs:
        """The right answer and the labels are not among them, since they only change the score."""
        words = [condition, question.text, *question.options, digest(question.metadata)]
        inputs: dict[str, Sequence[str | File]] = {
            "question": [*words, *self.options.generation.seeded_by(key)]
        }
        if entry.file and (condition == TRANSCRIPT or not self.options.blind):
            inputs["video"] = [entry.file]
        if condition == WITH:
            inputs["subtitles"] = [entry.subtitles] if entry.subtitles else []
        return inputs

    async def _context(
        self, entry: Entry, condition: str, folder: RunFolder, model: Model
    ) -> Context:
        video = self._video(entry)
        start, end = self.options.sampling.start, self.options.sampling.end
        if condition == TRANSCRIPT:
            assert entry.file
            transcript = await self._transcribe(entry.file, model)
            folder.add_settings(
                speech_model_digest=transcript.model_digest, speech_model=transcript.model
            )
            cues = subtitles.transcript_cues(transcript, start, end)
            return Context(video, cues, prompt.TRANSCRIPT)
        if condition != WITH or not entry.subtitles:
            return Context(video)
        cues = await self._cached_subtitles(entry.subtitles)
        if self.options.all_subtitles or not video:
            return Context(video, subtitles.cues_between(cues, start, end))
        times = (await model.plan(video)).timestamps
        return Context(video, subtitles.cues_at(cues, times), frame_times=times)

    async def _load_subtitles(self, file: File) -> list[Cue]:
        return await asyncio.to_thread(self.read_subtitles, file)

    async def _transcribe(self, source: Source, model: Model) -> Transcript:
        if not self._speech_client:
            assert isinstance(model, ServerConnection)
            return await model.transcribe(source)
        try:
            return await self._speech_client.transcribe(source)
        except RequestError as error:
            if error.ends_run:
                # Passed on as it is, it would mark the answering replica as lost.
                raise RunStopped(f"--speech-server: {error}") from None
            raise
