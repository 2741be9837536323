"""Video-MME. Its prompt is the default one, and a run keeps its questions in the official files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from telecine.evals.multiple_choice.benchmark import MultipleChoiceBenchmark
from telecine.evals.multiple_choice.own_questions import read_own_questions
from telecine.evals.multiple_choice.questions import Dataset, Question, Select
from telecine.evals.multiple_choice.scoring import WITH, WITHOUT, item_id
from telecine.evals.scoring import Cell, Outcome, Scorecard, Table, estimate, label
from telecine.evals.stats import Estimate
from telecine.evals.store import Run, RunFolder
from telecine.evals.tasks.video_mme import results, scoring
from telecine.evals.tasks.video_mme.dataset import read_dataset

_QUESTIONS = 2700
# Without and with subtitles, from the Video-MME paper and, from Qwen2.5-VL on, the model cards.
_PUBLISHED = {
    "Qwen3.5-9B": (78.4, 84.5),
    "Gemini 1.5 Pro": (75.0, 81.3),
    "GPT-4o": (71.9, 77.2),
    "Qwen2.5-VL-7B": (65.1, 71.6),
    "GPT-4V": (59.9, 63.3),
    "SmolVLM2-2.2B": (52.1, None),
    "LLaVA-NeXT-Video": (52.0, 54.9),
    "InternVL-Chat-V1.5": (50.7, 52.4),
    "SmolVLM2-500M": (42.2, None),
    "Video-LLaVA": (39.9, 41.6),
    "SmolVLM2-256M": (33.7, None),
}


class VideoMME(MultipleChoiceBenchmark):
    """Video-MME, or a user's own questions asked and scored in the same way."""

    name = "video-mme"
    outputs = ("results.*.json",)
    data_help = "A hub name, the data set's folder, or a file of own questions."
    examples = (
        "lmms-lab/Video-MME --out runs/first --subtitles both",
        "Video-MME --out runs/sweep --sample 90 --sweep 8,16,32",
        "questions.csv --out runs/mine --frames 16",
    )

    def load(self, data: Path, select: Select, needs_videos: bool) -> Dataset:
        read = read_own_questions if data.is_file() else read_dataset
        return read(data, select, needs_videos)

    @classmethod
    def aggregate(cls, scorecard: Scorecard, questions: Sequence[Question]) -> Scorecard:
        conditions = {
            name: [scoring.with_official_score(outcome) for outcome in outcomes]
            for name, outcomes in scorecard.conditions.items()
        }
        tables = list(scorecard.tables)
        if scorecard.title == results.TITLE:
            tables.append(_published_table(conditions, len(questions)))
        strict, *others = scorecard.metrics
        return replace(
            scorecard,
            conditions=conditions,
            metrics=[strict, scoring.OFFICIAL, *others],
            explanation=scoring.EXPLANATION,
            tables=tables,
            summary={"accuracy": {c: scoring.accuracy_json(o) for c, o in conditions.items()}},
        )

    def questions_digest(self) -> str:
        videos = results.to_results(self.dataset.questions)
        return blake3("".join(video.model_dump_json() for video in videos).encode()).hexdigest()

    async def finish(self, folder: RunFolder) -> None:
        for condition in self.conditions:
            answers = [folder.answer(item_id(condition, each)) for each in self.dataset.questions]
            responses = [answer.text if answer else "" for answer in answers]
            videos = results.to_results(self.dataset.questions, responses)
            results.write_results(folder.path / f"results.{condition}.json", videos)

    @classmethod
    def saved_questions(cls, run: Run, conditions: Sequence[str]) -> list[Question]:
        files = [run.finished_file(f"results.{condition}.json") for condition in conditions]
        return [question for question, _ in results.from_results(results.read_results(files[0]))]


def _published_table(conditions: Mapping[str, Sequence[Outcome]], questions: int) -> Table:
    rows: list[list[Cell]] = [
        [model, *(Estimate(x / 100, None, None, _QUESTIONS) if x else None for x in scores)]
        for model, scores in _PUBLISHED.items()
    ]
    caption = "From the paper and model cards. Each model had its own frames, pixels and prompt."
    if questions == _QUESTIONS:
        own = (estimate(conditions.get(name, []), scoring.OFFICIAL) for name in (WITHOUT, WITH))
        rows.insert(0, ["This run, official accuracy", *own])
    else:
        caption += f" They are of all {_QUESTIONS} questions, so not like this run's {questions}."
    return Table("Published scores", ["", label(WITHOUT), label(WITH)], rows, caption, "bars")
