"""The official results file: videos, each with its questions and the model's responses."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from telecine.errors import TelecineError
from telecine.evals.files import describe_invalid, read_text, write_json
from telecine.evals.rows import Label
from telecine.evals.tasks.video_mme.extraction import letters_for

UNKNOWN = "unknown"  # A label that a user's own question does not give.
DURATIONS = ("short", "medium", "long", UNKNOWN)

Letter = Annotated[str, BeforeValidator(lambda v: str(v).strip().upper())]
Duration = Annotated[
    Literal["short", "medium", "long", "unknown"], BeforeValidator(lambda v: str(v).strip().lower())
]

# A string, which is kept, or a comma before a closing bracket, as in the official template.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+")|,(?=\s*[\]}])')


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    question_id: Label
    task_type: Label
    question: str = ""
    options: list[str] = []
    answer: Letter
    response: Annotated[str, BeforeValidator(lambda v: "" if v is None else v)]

    @model_validator(mode="after")
    def _answer_is_an_option(self) -> Self:
        if self.answer not in list(letters := letters_for(self.options)):
            raise ValueError(f"the answer {self.answer!r} is not one of {', '.join(letters)}")
        return self


class VideoResults(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    video_id: Label
    duration: Duration
    domain: Label
    sub_category: Label
    questions: list[Question]


def read_results(path: Path) -> list[VideoResults]:
    text = _TRAILING_COMMA.sub(lambda found: found[1] or " ", read_text(path))
    try:
        videos = TypeAdapter(list[VideoResults]).validate_json(text)
    except ValidationError as error:
        raise TelecineError(
            f"{path} is not a Video-MME results file: {describe_invalid(error, 'video')}"
        ) from error
    check_questions(videos, path)
    return videos


def check_questions(videos: list[VideoResults], source: Path) -> None:
    ids = Counter((video.video_id, q.question_id) for video in videos for q in video.questions)
    if not ids:
        raise TelecineError(f"{source} has no questions")
    (_, question_id), times = ids.most_common(1)[0]
    if times > 1:
        raise TelecineError(f"{source} has question {question_id} {times} times")


def write_results(path: Path, videos: list[VideoResults]) -> None:
    write_json(path, [video.model_dump() for video in videos])
