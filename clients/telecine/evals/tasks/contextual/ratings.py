"""How well each judge and metric agrees with people's ratings of the same answers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from telecine.errors import TelecineError
from telecine.evals.files import read_json
from telecine.evals.rows import read_rows
from telecine.evals.scoring import Table
from telecine.evals.tasks.contextual.judgments import of_model

_WORDS = {"yes": 1, "true": 1, "no": 0, "false": 0}


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # From 0 to 1, a comma can only be a decimal one.
    return _WORDS.get(value.strip().lower(), value.replace(",", "."))


Rating = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]


class _Row(BaseModel, str_strip_whitespace=True):
    image_url: str
    rating: Rating


def read_ratings(path: Path, model: str | None, urls: Collection[str]) -> dict[str, float]:
    """By URL, the share of raters who accepted the answer. Other items' ratings are left out."""
    if path.suffix.lower() == ".json":
        form = TypeAdapter(dict[str, dict[str, Rating]])
        models = read_json(path, form, 'a file of ratings, {"model": {url: 0 or 1}}')
        ratings = of_model(models, None if len(models) == 1 else model, path)
    else:
        votes = defaultdict(list)
        for row in read_rows(path, _Row):
            votes[row.image_url].append(row.rating)
        ratings = {url: fmean(each) for url, each in votes.items()}
    if not (known := {url: rating for url, rating in ratings.items() if url in urls}):
        raise TelecineError(f"no image_url in {path} is one of these items'")
    return known


@dataclass(frozen=True)
class Agreement:
    count: int
    roc_auc: float | None
    spearman: float | None

    @classmethod
    def of(cls, scores: Mapping[str, float], ratings: Mapping[str, float]) -> "Agreement":
        """A figure is None where the ratings or the scores are too alike to give one."""
        from scipy.stats import mannwhitneyu, spearmanr

        pairs = [(score, ratings[url]) for url, score in scores.items() if url in ratings]
        accepted = [score for score, rating in pairs if rating > 0.5]
        rejected = [score for score, rating in pairs if rating < 0.5]
        roc_auc = spearman = None
        if accepted and rejected:
            wins = mannwhitneyu(accepted, rejected, method="asymptotic").statistic
            roc_auc = float(wins) / (len(accepted) * len(rejected))
        sides = list(zip(*pairs, strict=True))
        if sides and all(len(set(side)) > 1 for side in sides):
            spearman = float(spearmanr(*sides).statistic)
        return cls(len(pairs), roc_auc, spearman)


def agreement_table(agreements: Mapping[str, Agreement]) -> Table:
    rows = [
        [
            name,
            str(each.count),
            *(None if x is None else f"{x:.3f}" for x in (each.roc_auc, each.spearman)),
        ]
        for name, each in agreements.items()
    ]
    caption = (
        "Over the answers that were both rated and scored. ROC-AUC is against the raters' "
        "majority, leaving out ties. A dash means that the ratings or scores do not vary."
    )
    return Table("Agreement with the ratings", ["", "n", "ROC-AUC", "Spearman"], rows, caption)
