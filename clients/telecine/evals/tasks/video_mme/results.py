"""The official results file: videos, each with its questions and the model's responses."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Self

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
from telecine.evals.multiple_choice.answers import letters_for
from telecine.evals.multiple_choice.questions import Duration, Question
from telecine.evals.rows import Label

TITLE = "Video-MME"

Letter = Annotated[str, BeforeValidator(lambda v: str(v).strip().upper())]

# A string, which is kept, or a comma before a closing bracket, as in the official template.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+")|,(?=\s*[\]}])')


class QuestionResult(BaseModel):
    """A question in the official format. A run's questions_digest hashes these fields."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    question_id: Label
    task_type: Label
    question: str = ""
    options: list[str] = []
    answer: Letter
    response: Annotated[str, BeforeValidator(lambda v: "" if v is None else v)]

    @model_validator(mode="after")
    def _answer_is_an_option(self) -> Self:
        letters = list(letters_for(self.options))
        if self.answer not in letters:
            raise ValueError(f"the answer {self.answer!r} is not one of {', '.join(letters)}")
        return self


class VideoResults(BaseModel):
    """A video in the official format."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    video_id: Label
    duration: Duration
    domain: Label
    sub_category: Label
    questions: list[QuestionResult]


def from_results(videos: Iterable[VideoResults]) -> Iterator[tuple[Question, str]]:
    """Each question, with its response."""
    for video in videos:
        for each in video.questions:
            labels = {
                "duration": video.duration,
                "domain": video.domain,
                "task_type": each.task_type,
                "sub_category": video.sub_category,
            }
            question = Question(
                each.question_id, video.video_id, each.question, each.options, each.answer, labels
            )
            yield question, each.response


def to_results(questions: Sequence[Question], responses: Sequence[str] = ()) -> list[VideoResults]:
    """With no `responses`, each is empty."""
    videos: dict[str, VideoResults] = {}
    for question, response in zip(questions, responses or [""] * len(questions), strict=True):
        if question.video_id not in videos:
            fields = {**question.labels, "video_id": question.video_id, "questions": []}
            videos[question.video_id] = VideoResults.model_validate(fields)
        result = QuestionResult(
            question_id=question.id,
            task_type=question.labels["task_type"],
            question=question.text,
            options=list(question.options),
            answer=question.answer,
            response=response,
        )
        videos[question.video_id].questions.append(result)
    return list(videos.values())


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
