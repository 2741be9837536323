"""Reads a user's own multiple-choice questions, from a table beside their videos."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from telecine.errors import TelecineError
from telecine.evals.rows import Label, check_unique, read_rows
from telecine.evals.tasks.video_mme.dataset import Select
from telecine.evals.tasks.video_mme.entries import Dataset, Entry, check_found
from telecine.evals.tasks.video_mme.extraction import LETTERS, without_letter
from telecine.evals.tasks.video_mme.prompt import lettered
from telecine.evals.tasks.video_mme.results import UNKNOWN, Duration, Question, VideoResults


def _as_list(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value


Option = Label | None


class _Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    video: str
    question: str
    answer: Label
    options: Annotated[list[Label], BeforeValidator(_as_list)] = []
    a: Option = None
    b: Option = None
    c: Option = None
    d: Option = None
    e: Option = None
    f: Option = None
    g: Option = None
    h: Option = None
    id: Label | None = None
    subtitles: str | None = None
    duration: Duration = "unknown"
    domain: Label = UNKNOWN
    sub_category: Label = UNKNOWN
    task_type: Label = UNKNOWN

    @model_validator(mode="after")
    def _settle(self) -> Self:
        """Leaves `options` as bare texts, and `answer` as a letter."""
        columns = [getattr(self, letter) for letter in LETTERS.lower()]
        filled = [text for text in columns if text]
        if None in columns[: len(filled)]:
            raise ValueError(
                f"option {LETTERS[columns.index(None)]} is empty, and a later one is not"
            )
        texts = self.options or filled
        if not 2 <= len(texts) <= len(LETTERS) or (self.options and filled):
            raise ValueError(
                "give 2 to 8 options, in columns A, B, C... or in a list named options"
            )
        if all(re.match(rf"{a}[.)] ", text) for a, text in zip(LETTERS, texts, strict=False)):
            texts = [without_letter(text) for text in texts]
        letters, said = LETTERS[: len(texts)], self.answer.casefold()
        if said.isdecimal() and int(said) <= len(texts) and said in texts:
            raise ValueError(
                f"the answer {said} could be an option's text or its position: give its letter"
            )
        if (bare := re.fullmatch(r"\(?([a-h])[.)]?", said)) and bare[1].upper() in letters:
            meant = [bare[1].upper()]
        else:
            spellings = zip(letters, texts, lettered(texts), strict=True)
            meant = [a for a, *forms in spellings if said in map(str.casefold, forms)]
        if len(meant) != 1:
            raise ValueError(
                f"the answer {self.answer!r} is neither one of {', '.join(letters)} "
                "nor the text of one option"
            )
        self.options, self.answer = texts, meant[0]
        self.video = self.video.replace("\\", "/")
        return self


def read_own_questions(table: Path, select: Select = list, needs_videos: bool = True) -> Dataset:
    videos: dict[str, VideoResults] = {}
    subtitles: dict[str, Path] = {}
    for row in read_rows(table, _Row):
        labels = row.model_dump(include={"duration", "domain", "sub_category"})
        video = videos.setdefault(
            row.video, VideoResults(video_id=row.video, **labels, questions=[])
        )
        for name, label in labels.items():
            if getattr(video, name) == UNKNOWN:
                setattr(video, name, label)
            elif label not in (UNKNOWN, getattr(video, name)):
                raise TelecineError(f"{table} gives {row.video} more than one {name}")
        video.questions.append(
            Question(
                question_id=row.id or f"{row.video}#{len(video.questions) + 1}",
                task_type=row.task_type,
                question=row.question,
                options=lettered(row.options),
                answer=row.answer,
                response="",
            )
        )
        if row.subtitles:
            named = table.parent / row.subtitles.replace("\\", "/")
            if not named.is_file():
                raise TelecineError(f"{table} names the subtitles {named}, which do not exist")
            if subtitles.setdefault(row.video, named) != named:
                raise TelecineError(f"{table} gives {row.video} more than one subtitles file")
    check_unique(table, "the video name", [video.video_id for video in videos.values()])
    check_unique(table, "the id", [q.question_id for v in videos.values() for q in v.questions])

    names = {video.video_id: name for name, video in videos.items()}
    entries = [
        _entry(video, table.parent / (name := names[video.video_id]), subtitles.get(name))
        for video in select([*videos.values()])
    ]
    missing = [entry.video.video_id for entry in entries if needs_videos and not entry.file]
    check_found(table.resolve().parent, missing, len(entries))
    return Dataset(f"Questions from {table.name}", str(table.resolve()), entries)


def _entry(video: VideoResults, file: Path, subtitles: Path | None) -> Entry:
    beside = (file.parent / f"{file.stem}{suffix}" for suffix in (".srt", ".SRT"))
    cues = subtitles or next(filter(Path.is_file, beside), None)
    found = file.is_file()
    return Entry(video, file if found else None, file.stat().st_size if found else 0, cues)
