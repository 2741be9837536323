"""The official files, which are {"model": {url: value}}, and the scoring of judgments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from telecine.errors import TelecineError
from telecine.evals.files import abbreviate, read_json
from telecine.evals.scoring import (
    Cell,
    Metric,
    Outcome,
    Status,
    Table,
    counts,
    counts_by,
    estimate,
    group_by,
)
from telecine.evals.tasks.contextual.dataset import Instruction, category_rank

STRICT = Metric("strict acceptance")
OFFICIAL = Metric("official acceptance", skips_unanswered=True)
EXPLANATION = (
    "Strict counts an item with no readable verdict as not accepted; official leaves it out."
)


def of_model[T](
    models: Mapping[str, Mapping[str, T]], name: str | None, path: Path
) -> dict[str, T]:
    if name is None and len(models) == 1:
        [name] = models
    if name is None or name not in models:
        raise TelecineError(
            f"{path} has {abbreviate([*models]) or 'no model'}: choose with --model"
        )
    return {url.strip(): value for url, value in models[name].items()}


def read_judgments(path: Path, model: str | None) -> dict[str, bool]:
    form = TypeAdapter(dict[str, dict[str, bool | None]])
    models = read_json(path, form, 'a file of judgments, {"model": {url: 0 or 1}}')
    return {url: mark for url, mark in of_model(models, model, path).items() if mark is not None}


def outcome_of(item: Instruction, accepted: bool | None, response: str = "") -> Outcome:
    """The outcome of an item that was put to a judge. `accepted` is None if it has no verdict."""
    status: Status = "not judged"
    scores = {STRICT.name: 0.0}
    if accepted is not None:
        status = "correct" if accepted else "wrong"
        scores = {STRICT.name: float(accepted), OFFICIAL.name: float(accepted)}
    return Outcome(
        id=item.image_url,
        record_id=item.image_url,
        group=item.image_url,
        labels={"category": item.category},
        question=item.instruction,
        reference=item.response,
        response=response,
        status=status,
        scores=scores,
    )


def score_judgments(items: Sequence[Instruction], verdicts: Mapping[str, bool]) -> list[Outcome]:
    if any(item.response for item in items):
        # As in a run, where only some items have a reference the others could not be judged.
        items = [item for item in items if item.response or item.image_url in verdicts]
    ranked = sorted(items, key=category_rank)
    return [outcome_of(item, verdicts.get(item.image_url)) for item in ranked]


def acceptance_json(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Official acceptance is correct / answered, and strict is correct / total."""
    by_category = counts_by(outcomes, OFFICIAL, "category")
    cells = {"overall": counts(outcomes, OFFICIAL), "by_category": by_category}
    return cells | {"strict": cells}


def acceptance_table(outcomes: Sequence[Outcome]) -> Table:
    rows: list[list[Cell]] = []
    for name, part in {"overall": outcomes, **group_by(outcomes, "category")}.items():
        judged = f"{counts(part, OFFICIAL)['answered']} of {len(part)}"
        rows.append([name, judged, estimate(part, STRICT), estimate(part, OFFICIAL)])
    caption = f"In percent, with 95% intervals. {EXPLANATION}"
    return Table("Acceptance", ["", "judged", "strict", "official"], rows, caption)
