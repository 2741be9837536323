"""Scores the answers to multiple-choice questions, under each condition and rotation."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from telecine.evals import stats
from telecine.evals.multiple_choice.questions import Question, duration_rank
from telecine.evals.registry import BENCHMARKS
from telecine.evals.report.accuracy import difference_table
from telecine.evals.scoring import Metric, Outcome, Scorecard, Status, Table, label

if TYPE_CHECKING:
    from telecine.evals.store import Run

STRICT = Metric("strict accuracy")
EVERY_ROTATION = Metric("right in every rotation")
MEAN_ROTATION = Metric("mean over rotations", is_binary=False)

# The conditions under which a question can be asked.
WITHOUT, WITH, TRANSCRIPT = "without_subtitles", "with_subtitles", "with_transcript"

Parse = Callable[[str, Sequence[str]], str]  # From a response and the options to a letter, or "".


class _Reading(NamedTuple):
    """The right letter and the letter that was given, for one rotation of a question."""

    right: str
    given: str


def conditions_of(subtitles: str, transcript: bool) -> list[str]:
    conditions = {"without": [WITHOUT], "with": [WITH], "both": [WITHOUT, WITH]}[subtitles]
    if transcript:
        conditions.append(TRANSCRIPT)
    return conditions


def turns_of(question: Question, rotations: bool) -> range:
    return range(len(question.options) if rotations else 1)


def item_id(condition: str, question: Question, turns: int = 0) -> str:
    """The id of one asking of a question in answers.jsonl."""
    rotation = f"rotated_{turns}/" if turns else ""
    return f"{rotation}{condition}/{question.video_id}/{question.id}"


def outcome_of(question: Question, response: str | None, letter: str, record_id: str) -> Outcome:
    """`response` is None if the question failed, and `letter` is what it was read as."""
    status: Status = "correct" if letter == question.answer else "wrong"
    if not letter:
        status = "failed" if response is None else "unreadable"
    return Outcome(
        id=question.id,
        record_id=record_id,
        group=question.video_id,
        labels=question.labels,
        question=question.text,
        reference=question.answer,
        response=response or "",
        status=status,
        scores={STRICT.name: float(status == "correct")},
        options=question.options,
        letter=letter,
    )


def score_answers(
    run: "Run", conditions: Sequence[str], questions: Sequence[Question], parse: Parse
) -> Scorecard:
    rotations = run.setting("rotations")
    outcomes = defaultdict(list)
    by_letter = defaultdict(list)  # By right letter and condition: each video, and its score.
    for condition in conditions:
        for question in sorted(questions, key=duration_rank):
            readings = []
            for turns in turns_of(question, rotations):
                rotated = question.rotated(turns)
                answer = run.answer(item_id(condition, question, turns))
                given = parse(answer.text, rotated.options) if answer else ""
                readings.append(_Reading(rotated.answer, given))
                is_right = given == rotated.answer
                by_letter[rotated.answer, condition].append((question.video_id, is_right))
            outcomes[condition].append(_outcome(run, condition, question, readings))
    scorecard = Scorecard(
        title=run.metadata.title or BENCHMARKS[run.settings["benchmark"]].title,
        conditions=dict(outcomes),
        metrics=[STRICT, EVERY_ROTATION, MEAN_ROTATION] if rotations else [STRICT],
        explanation="An unanswered question counts as wrong. Intervals are clustered by video.",
        notices=list(_notices(run)),
    )
    tables = list(_gain_tables(run, scorecard))
    if rotations:
        tables.append(_letter_table(by_letter, conditions))
    return replace(scorecard, tables=tables)


def _outcome(
    run: "Run", condition: str, question: Question, readings: Sequence[_Reading]
) -> Outcome:
    record_id = item_id(condition, question)
    answer = run.answer(record_id)
    outcome = outcome_of(question, answer.text if answer else None, readings[0].given, record_id)
    if len(readings) == 1:
        return outcome
    marks = [right == given for right, given in readings]
    scores = {EVERY_ROTATION.name: float(all(marks)), MEAN_ROTATION.name: fmean(marks)}
    note = ", ".join(f"{given or 'none'} for {right}" for right, given in readings)
    return replace(
        outcome,
        scores={**outcome.scores, **scores},
        notes={"rotations": note},
        repeat_ids=[item_id(condition, question, turns) for turns in range(1, len(readings))],
    )


def _notices(run: "Run") -> Iterator[str]:
    if run.setting("blind"):
        yield "This is a blind run: the model was shown no video."
    if run.setting("transcript"):
        yield (
            f"The transcript is text written by {run.setting('speech_model') or 'a speech model'}: "
            "the model did not hear the audio."
        )


def _gain_tables(run: "Run", scorecard: Scorecard) -> Iterator[Table]:
    """The gain of each other condition over the plain one, if the run has both."""
    subtitles = "all subtitles" if run.setting("all_subtitles") else "subtitles"
    names = {WITH: subtitles, TRANSCRIPT: "transcript"}
    plain = scorecard.conditions.get(WITHOUT, [])
    columns = {
        names[condition]: (plain, outcomes)
        for condition, outcomes in scorecard.conditions.items()
        if condition != WITHOUT
    }
    if plain and columns:
        kinds = {k: v for k, v in scorecard.breakdowns.items() if k in ("duration", "domain")}
        yield difference_table(f"Gain from {' and '.join(columns)}", columns, STRICT, kinds)


def _letter_table(
    scores: Mapping[tuple[str, str], stats.Clustered], conditions: Sequence[str]
) -> Table:
    rows = [
        [letter, *(stats.proportion(scores[letter, condition]) for condition in conditions)]
        for letter in sorted({letter for letter, _ in scores})
    ]
    caption = "Every question has its right answer at each letter once, so a gap is a bias."
    title = f"By the right answer's letter: {STRICT.name}"
    return Table(title, ["", *map(label, conditions)], rows, caption, "bars")
