"""Runs Video-MME against servers, and writes the run's results and summary."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from telecine.answer import ServerInfo
from telecine.async_client import AsyncClient
from telecine.errors import TelecineError
from telecine.evals import runner
from telecine.evals.files import write_json
from telecine.evals.run_folder import FORMAT_VERSION, RunFolder, open_run
from telecine.evals.throughput import Throughput, measure
from telecine.evals.video_mme import prompt
from telecine.evals.video_mme.dataset import Entry, read_dataset
from telecine.evals.video_mme.results import Question, VideoResults, write_results
from telecine.evals.video_mme.scoring import Scores, score
from telecine.evals.video_mme.subtitles import lines_at, read_cues
from telecine.query import Message, Query, Sampling, Video

WITHOUT, WITH = "without_subtitles", "with_subtitles"
CONDITIONS = {"without": [WITHOUT], "with": [WITH], "both": [WITHOUT, WITH]}


@dataclass(frozen=True)
class Options:
    frames: int | None = None
    subtitles: str = "without"
    max_tokens: int = 16
    videos_at_once: int = 8
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class Summary:
    server: ServerInfo
    scores: dict[str, Scores]  # By condition.
    failures: dict[str, str]
    throughput: Throughput


async def evaluate(data: Path, out: Path, servers: Sequence[str], options: Options) -> Summary:
    entries, conditions = read_dataset(data), CONDITIONS[options.subtitles]
    if WITH in conditions and not any(entry.subtitles for entry in entries):
        raise TelecineError(f"{data} has no subtitles: expected subtitle.zip, or subtitle/*.srt")
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(server)) for server in servers]
        info = await runner.common_info(clients)
        settings = _settings(entries, info, options)
        folder = stack.enter_context(open_run(out, settings, {"server": asdict(info)}))
        groups = _groups(entries, conditions, options)
        await runner.run(clients, groups, folder, options.videos_at_once)

        scores = {}
        for condition in conditions:
            videos = [_with_responses(entry.video, condition, folder) for entry in entries]
            write_results(out / f"results.{condition}.json", videos)
            scores[condition] = score(videos)
        failures = {key: record.error for key, record in folder.latest.items() if record.error}
        summary = Summary(info, scores, failures, measure(folder.history))
        write_json(
            out / "summary.json",
            {
                "format_version": FORMAT_VERSION,
                "settings": settings,
                "server": asdict(info),
                "accuracy": {condition: each.as_json() for condition, each in scores.items()},
                "throughput": asdict(summary.throughput),
                "failures": failures,
            },
        )
    return summary


def _settings(entries: list[Entry], info: ServerInfo, options: Options) -> dict[str, Any]:
    """All that decides the answers. A run resumes only if none of it has changed."""
    questions = "".join(entry.video.model_dump_json() for entry in entries)
    return {
        "benchmark": "video-mme",
        "questions_digest": blake3(questions.encode()).hexdigest(),
        "model_digest": info.model_digest,
        "dtype": info.dtype,
        "vision_dtype": info.vision_dtype,
        "frames": options.frames,
        **vars(options.sampling),
        "times": list(options.sampling.times),
        "subtitles": options.subtitles,
        "max_tokens": options.max_tokens,
        "temperature": 0,
        "prompt": prompt.SUBTITLES + prompt.QUESTION,
    }


def _item_id(condition: str, video: VideoResults, question: Question) -> str:
    return f"{condition}/{video.video_id}/{question.question_id}"


def _groups(entries: list[Entry], conditions: list[str], options: Options) -> list[runner.Group]:
    # A video's questions all want its cues at once, and share one reading of them.
    reading = lru_cache(options.videos_at_once)(
        lambda file: asyncio.ensure_future(asyncio.to_thread(read_cues, file))
    )

    async def query(entry: Entry, question: Question, condition: str, client: AsyncClient) -> Query:
        video, lines = Video(entry.file, options.frames, **vars(options.sampling)), []
        if condition == WITH and entry.subtitles:
            cues = await reading(entry.subtitles)
            lines = lines_at(cues, (await client.plan(video)).timestamps)
        message = Message([video, prompt.prompt(question, lines)])
        return Query([message], max_tokens=options.max_tokens)

    return [
        runner.Group(
            entry.video.video_id,
            entry.size_bytes,
            [
                runner.Item(
                    _item_id(condition, entry.video, question),
                    partial(query, entry, question, condition),
                )
                for condition in conditions
                for question in entry.video.questions
            ],
        )
        for entry in entries
    ]


def _with_responses(video: VideoResults, condition: str, folder: RunFolder) -> VideoResults:
    filled = video.model_copy(deep=True)
    for question in filled.questions:
        answer = folder.latest[_item_id(condition, video, question)].answer
        question.response = answer.text if answer else ""
    return filled
