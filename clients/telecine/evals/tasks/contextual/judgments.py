"""The official files, which are {"model": {url: value}}, and the scoring of judgments."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from telecine.errors import TelecineError
from telecine.evals.counts import Count
from telecine.evals.files import abbreviate, read_json
from telecine.evals.scoring import Cell, Table
from telecine.evals.tasks.contextual.dataset import Instruction, category_rank

T = TypeVar("T")

EXPLANATION = (
    "Strict counts an item with no readable verdict as not accepted; official leaves it out."
)


def of_model(models: Mapping[str, Mapping[str, T]], name: str | None, path: Path) -> dict[str, T]:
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


@dataclass
class Acceptance:
    overall: Count = field(default_factory=Count)
    by_category: defaultdict[str, Count] = field(default_factory=lambda: defaultdict(Count))

    @classmethod
    def of(cls, items: Sequence[Instruction], judgments: Mapping[str, bool]) -> "Acceptance":
        result = cls()
        for item in sorted(items, key=category_rank):
            for count in result.overall, result.by_category[item.category]:
                count.add(item.image_url, judgments.get(item.image_url))
        return result

    def as_json(self) -> dict[str, Any]:
        """Official acceptance is correct / answered, and strict is correct / total."""
        by_category = {name: count.as_json() for name, count in self.by_category.items()}
        cells = {"overall": self.overall.as_json(), "by_category": by_category}
        return cells | {"strict": cells}

    def table(self) -> Table:
        rows: list[list[Cell]] = []
        for name, count in {"overall": self.overall, **self.by_category}.items():
            judged = "{answered} of {total}".format(**count.as_json())
            rows.append([name, judged, count.of_all, count.of_answered])
        caption = f"In percent, with 95% intervals. {EXPLANATION}"
        return Table("Acceptance", ["", "judged", "strict", "official"], rows, caption)
