"""What a Video-MME run's answers come to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from telecine.evals import stats
from telecine.evals.report.accuracy import changes
from telecine.evals.scoring import (
    Cell,
    Metric,
    Outcome,
    Scorecard,
    Status,
    Table,
    estimate,
    label,
)
from telecine.evals.stats import Estimate
from telecine.evals.store import Run
from telecine.evals.task import finished_file
from telecine.evals.tasks.video_mme.conditions import (
    TRANSCRIPT,
    WITH,
    WITHOUT,
    conditions_of,
    item_id,
    turns_of,
)
from telecine.evals.tasks.video_mme.dataset import TITLE
from telecine.evals.tasks.video_mme.extraction import official_letter, strict_letter
from telecine.evals.tasks.video_mme.prompt import rotated
from telecine.evals.tasks.video_mme.results import DURATIONS, Question, VideoResults, read_results
from telecine.evals.tasks.video_mme.scoring import EXPLANATION, score

STRICT, OFFICIAL = Metric("strict accuracy"), Metric("official accuracy")
EVERY_ROTATION = Metric("right in every rotation")
MEAN_ROTATION = Metric("mean over rotations", is_share=False)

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


def findings(run: Run) -> Scorecard:
    results = {
        condition: read_results(finished_file(run, f"results.{condition}.json"))
        for condition in conditions_of(run.setting("subtitles"), run.setting("transcript"))
    }
    conditions = {name: list(_outcomes(run, name, videos)) for name, videos in results.items()}
    rotation = [EVERY_ROTATION, MEAN_ROTATION] if run.setting("rotations") else []
    found = Scorecard(
        title=run.about.title or TITLE,
        conditions=conditions,
        measures=[STRICT, OFFICIAL, *rotation],
        explanation=EXPLANATION,
        notices=list(_notices(run)),
        summary={"accuracy": {name: score(videos).as_json() for name, videos in results.items()}},
    )
    tables = list(_gains(run, found))
    if rotation:
        tables.append(_by_position(run, results))
    if found.title == TITLE:
        tables.append(_published(conditions))
    return replace(found, tables=tables)


def _readings(
    run: Run, condition: str, video: VideoResults, question: Question
) -> Iterator[tuple[str, str]]:
    """For each rotation, the right letter and the one that was given."""
    for turns in turns_of(question, run.setting("rotations")):
        asked, answer = (
            rotated(question, turns),
            run.answer(item_id(condition, video, question, turns)),
        )
        yield asked.answer, strict_letter(answer.text, asked.options) if answer else ""


def _outcomes(run: Run, condition: str, videos: Sequence[VideoResults]) -> Iterator[Outcome]:
    for video in sorted(videos, key=lambda video: DURATIONS.index(video.duration)):
        for question in video.questions:
            answer = run.answer(record_id := item_id(condition, video, question))
            question.response = answer.text if answer else ""
            readings = list(_readings(run, condition, video, question))
            marks, letter = [right == given for right, given in readings], readings[0][1]
            scores, notes = {STRICT.name: float(marks[0])}, {}
            if official := official_letter(question.response, question.options):
                scores[OFFICIAL.name] = float(official == question.answer)
            if len(marks) > 1:
                scores |= {EVERY_ROTATION.name: float(all(marks)), MEAN_ROTATION.name: fmean(marks)}
                notes["rotations"] = ", ".join(f"{b or 'none'} for {a}" for a, b in readings)
            status: Status = "correct" if marks[0] else "wrong" if letter else "unreadable"
            yield Outcome(
                id=question.question_id,
                record_id=record_id,
                group=video.video_id,
                labels={
                    "duration": video.duration,
                    "domain": video.domain,
                    "task_type": question.task_type,
                    "sub_category": video.sub_category,
                },
                question=question.question,
                reference=question.answer,
                response=question.response,
                status=status if answer else "failed",
                scores=scores,
                options=question.options,
                letter=letter,
                notes=notes,
            )


def _notices(run: Run) -> Iterator[str]:
    if run.setting("blind"):
        yield "This is a blind run: the model was shown no video."
    if run.setting("transcript"):
        yield (
            f"The transcript is text written by {run.setting('speech_model') or 'a speech model'}: "
            "the model did not hear the audio."
        )


def _gains(run: Run, found: Scorecard) -> Iterator[Table]:
    names = {WITH: "all subtitles" if run.setting("all_subtitles") else "subtitles"}
    names[TRANSCRIPT] = "transcript"
    if plain := found.conditions.get(WITHOUT):
        columns = {names[c]: (plain, each) for c, each in found.conditions.items() if c in names}
        kinds = {k: labels for k, labels in found.breakdowns.items() if k in ("duration", "domain")}
        if columns:
            yield changes(f"Gain from {' and '.join(columns)}", columns, STRICT, kinds)


def _by_position(run: Run, results: Mapping[str, Sequence[VideoResults]]) -> Table:
    marks = [
        (right, condition, video.video_id, right == given)
        for condition, videos in results.items()
        for video in videos
        for question in video.questions
        for right, given in _readings(run, condition, video, question)
    ]
    rows = []
    for letter in sorted({mark[0] for mark in marks}):
        cells = (
            stats.proportion(mark[2:] for mark in marks if mark[:2] == (letter, condition))
            for condition in results
        )
        rows.append([letter, *cells])
    caption = "Every question has its right answer at each letter once, so a gap is a bias."
    title = f"By the right answer's letter: {STRICT.name}"
    return Table(title, ["", *map(label, results)], rows, caption, "bars")


def _published(conditions: Mapping[str, Sequence[Outcome]]) -> Table:
    rows: list[list[Cell]] = [
        [model, *(Estimate(x / 100, None, None, _QUESTIONS) if x else None for x in scores)]
        for model, scores in _PUBLISHED.items()
    ]
    caption = "From the paper and model cards. Each model had its own frames, pixels and prompt."
    if (count := len(next(iter(conditions.values())))) == _QUESTIONS:
        own = (estimate(conditions.get(name, []), OFFICIAL) for name in (WITHOUT, WITH))
        rows.insert(0, ["This run, official accuracy", *own])
    else:
        caption += f" They are of all {_QUESTIONS} questions, so not like this run's {count}."
    return Table("Published scores", ["", label(WITHOUT), label(WITH)], rows, caption, "bars")
