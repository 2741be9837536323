"""Reads a user's own multiple-choice questions, from a table beside their videos."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from telecine.errors import TelecineError
from telecine.evals.multiple_choice.questions import (
    LETTERS,
    UNKNOWN,
    Dataset,
    Duration,
    Entry,
    Question,
    Select,
    by_video,
    check_found,
    lettered,
    without_letter,
)
from telecine.evals.rows import Label, check_unique, one_line, read_rows

_VIDEO_LABELS = "duration", "domain", "sub_category"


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
    def _normalise(self) -> Self:
        """Leaves `options` as bare texts, and `answer` as a letter."""
        self.options = self._option_texts()
        self.answer = self._answer_letter()
        self.video = self.video.replace("\\", "/")
        return self

    def _option_texts(self) -> list[str]:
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
            return [without_letter(text) for text in texts]
        return texts

    def _answer_letter(self) -> str:
        texts, said = self.options, self.answer.casefold()
        letters = LETTERS[: len(texts)]
        if said.isdecimal() and int(said) <= len(texts) and said in texts:
            raise ValueError(
                f"the answer {said} could be an option's text or its position: give its letter"
            )
        bare = re.fullmatch(r"\(?([a-h])[.)]?", said)
        if bare and bare[1].upper() in letters:
            return bare[1].upper()
        meant = [
            letter
            for letter, text, option in zip(letters, texts, lettered(texts), strict=True)
            if said in (text.casefold(), option.casefold())
        ]
        if len(meant) != 1:
            raise ValueError(
                f"the answer {self.answer!r} is neither one of {', '.join(letters)} "
                "nor the text of one option"
            )
        return meant[0]


def read_own_questions(table: Path, select: Select = list, needs_videos: bool = True) -> Dataset:
    rows_by_video = defaultdict(list)
    for row in read_rows(table, _Row):
        rows_by_video[row.video].append(row)
    questions = []
    files: dict[str, tuple[Path, Path | None]] = {}  # The video and its subtitles, by id.
    for name, rows in rows_by_video.items():
        questions += _questions(table, rows)
        files[one_line(name)] = table.parent / name, _subtitles(table, rows)
    check_unique(table, "the video name", [one_line(name) for name in rows_by_video])
    check_unique(table, "the id", [question.id for question in questions])

    selected = by_video(select(questions))
    entries = [Entry.on_disk(asked, *files[video_id]) for video_id, asked in selected.items()]
    if needs_videos:
        missing = [entry.video_id for entry in entries if not entry.file]
        check_found(table.resolve().parent, missing, len(entries))
    return Dataset(f"Questions from {table.name}", str(table.resolve()), entries)


def _questions(table: Path, rows: Sequence[_Row]) -> list[Question]:
    """The questions on one video. Any of its rows may give the video's labels."""
    video = rows[0].video
    labels = {}
    for kind in _VIDEO_LABELS:
        values = {getattr(row, kind) for row in rows} - {UNKNOWN}
        if len(values) > 1:
            raise TelecineError(f"{table} gives {video} more than one {kind}")
        labels[kind] = values.pop() if values else UNKNOWN
    return [
        Question(
            id=row.id or one_line(f"{video}#{number}"),
            video_id=one_line(video),
            text=row.question,
            options=lettered(row.options),
            answer=row.answer,
            labels={**labels, "task_type": row.task_type},
        )
        for number, row in enumerate(rows, 1)
    ]


def _subtitles(table: Path, rows: Sequence[_Row]) -> Path | None:
    """The file that one video's rows name, or else the .srt file beside the video."""
    video = rows[0].video
    named = [table.parent / row.subtitles.replace("\\", "/") for row in rows if row.subtitles]
    for path in named:
        if not path.is_file():
            raise TelecineError(f"{table} names the subtitles {path}, which do not exist")
        if path != named[0]:
            raise TelecineError(f"{table} gives {video} more than one subtitles file")
    file = table.parent / video
    beside = [file.parent / f"{file.stem}{suffix}" for suffix in (".srt", ".SRT")]
    return next(filter(Path.is_file, named + beside), None)
