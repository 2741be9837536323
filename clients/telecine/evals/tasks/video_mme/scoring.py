"""Video-MME's official reading of a response, and what `telecine score video-mme` gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from telecine.evals.multiple_choice.answers import letters_for, strict_letter
from telecine.evals.multiple_choice.questions import duration_rank
from telecine.evals.multiple_choice.scoring import STRICT, outcome_of
from telecine.evals.report.cells import format_value
from telecine.evals.scoring import (
    Metric,
    Outcome,
    Table,
    counts,
    counts_by,
    estimate,
    group_by,
    label,
)
from telecine.evals.stats import Estimate
from telecine.evals.tasks.video_mme.results import TITLE, from_results, read_results

OFFICIAL = Metric("official accuracy", skips_unanswered=True)
EXPLANATION = (
    "Strict counts an unanswered question as wrong; official leaves it out, and takes the first "
    "A to D even inside a word. Intervals are clustered by video."
)

_KINDS = "duration", "domain", "sub_category", "task_type"
_STOCK_PHRASES = (
    "The best answer is",
    "The correct answer is",
    "The answer is",
    "The answer",
    "Answer:",
    "Option:",
    "The correct answer",
    "The correct option",
)


def official_letter(response: str, options: Sequence[str] = ()) -> str:
    """The first A to D left after deleting stock phrases, even inside a word. "" if none."""
    text = response.strip()
    for phrase in _STOCK_PHRASES:
        text = text.replace(phrase, "")
    letters = letters_for(options)
    return next((character for character in text if character in letters), "")


def with_official_score(outcome: Outcome) -> Outcome:
    letter = official_letter(outcome.response, outcome.options)
    if not letter:
        return outcome
    score = float(letter == outcome.reference)
    return replace(outcome, scores={**outcome.scores, OFFICIAL.name: score})


def score_file(path: Path) -> list[Outcome]:
    """Scores a file in the official results format."""
    answered = sorted(from_results(read_results(path)), key=lambda pair: duration_rank(pair[0]))
    outcomes = []
    for question, response in answered:
        letter = strict_letter(response, question.options)
        outcomes.append(with_official_score(outcome_of(question, response, letter, question.id)))
    return outcomes


def accuracy_json(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Official accuracy is correct / answered. Under "strict", it is correct / total."""

    def tallies(part: Sequence[Outcome], metric: Metric, kinds: Sequence[str]) -> dict[str, Any]:
        by_kind = {f"by_{kind}": counts_by(part, metric, kind) for kind in kinds}
        return {"overall": counts(part, metric), **by_kind}

    def figures(metric: Metric) -> dict[str, Any]:
        durations = group_by(outcomes, "duration")
        within = {name: tallies(part, metric, _KINDS[1:]) for name, part in durations.items()}
        return tallies(outcomes, metric, _KINDS) | {"within_duration": within}

    return figures(OFFICIAL) | {"strict": figures(STRICT)}


def accuracy_table(outcomes: Sequence[Outcome]) -> Table:
    """Both accuracies, with a column for all videos and one for each duration."""
    columns = {"all": outcomes, **group_by(outcomes, "duration")}
    parts = list(columns.values())
    answered = [
        " / ".join(str(counts(part, metric)["answered"]) for metric in (STRICT, OFFICIAL))
        for part in parts
    ]
    rows = [
        *_accuracy_rows("Overall", parts),
        ["Answered", *answered],
        ["Questions", *(str(len(part)) for part in parts)],
    ]
    for kind in _KINDS:
        rows += [[""], [f"By {label(kind)}"]]
        grouped = [group_by(part, kind) for part in parts]
        for value in grouped[0]:
            rows += _accuracy_rows(f"  {value}", [each.get(value, []) for each in grouped])
    caption = f"In percent, as strict/official, each above its 95% interval. {EXPLANATION}"
    return Table(TITLE, ["", *columns], rows, caption)


def _accuracy_rows(name: str, parts: Sequence[Sequence[Outcome]]) -> Iterator[list[str]]:
    """A row of accuracies, and then a row of their intervals."""
    values, intervals = [name], [""]
    for part in parts:
        both = [estimate(part, STRICT), estimate(part, OFFICIAL)] if part else []
        values.append("/".join(format_value(each) if each else "-" for each in both))
        intervals.append("/".join(_short_interval(each) if each else "-" for each in both))
    yield values
    yield intervals


def _short_interval(accuracy: Estimate) -> str:
    return f"{100 * (accuracy.low or 0):.0f}-{100 * (accuracy.high or 0):.0f}"
