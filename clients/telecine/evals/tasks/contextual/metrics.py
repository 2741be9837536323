"""Scores of an answer against its reference that need no judge."""

from collections.abc import Container, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from pydantic import BaseModel, TypeAdapter

from telecine.errors import TelecineError, first_line
from telecine.evals.files import read_json, write_json
from telecine.evals.store import Run
from telecine.evals.tasks.contextual.dataset import Instruction

ROUGE = "ROUGE-L"
# By the name on the command line: the name shown, and the default model.
LEARNED = {
    "bertscore": ("BERTScore", "roberta-large"),
    "bleurt": ("BLEURT", "Elron/bleurt-large-512"),
}


class LearnedScores(BaseModel):
    """One learned metric's scores of a run, as metrics.json holds them."""

    metric: str
    model: str
    scores: dict[str, float]  # By URL.

    @property
    def name(self) -> str:
        """The name includes the model, since scores by different models are not comparable."""
        return f"{LEARNED[self.metric][0]} ({self.model})"


_SAVED = TypeAdapter(list[LearnedScores])


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer())


def rouge_l(reference: str, response: str) -> float:
    return float(_rouge_scorer().score(reference, response)["rougeL"].fmeasure)


def parse_metrics(options: Sequence[str]) -> list[tuple[str, str]]:
    """Each option is NAME or NAME=MODEL."""
    wanted = []
    for name, _, model in (option.partition("=") for option in options):
        if name.lower() not in LEARNED:
            raise TelecineError(f"--metric is {' or '.join(LEARNED)}, not {name!r}")
        if not find_spec("bert_score"):
            raise TelecineError("--metric needs telecine's metrics extra")
        wanted.append((name.lower(), model or LEARNED[name.lower()][1]))
    return wanted


def saved_metrics(run: Run) -> list[LearnedScores]:
    path = run.path / "metrics.json"
    return read_json(path, _SAVED, "a run's metrics") if path.exists() else []


def add_metrics(run: Run, items: Sequence[Instruction], wanted: Sequence[tuple[str, str]]) -> None:
    """Scores only the answers that have no score yet."""
    saved = {(each.metric, each.model): each for each in saved_metrics(run)}
    for metric, model in wanted:
        learned = saved.setdefault(
            (metric, model), LearnedScores(metric=metric, model=model, scores={})
        )
        pairs = {
            item.image_url: (item.response, answer.text.strip())
            for item in items
            if item.response and item.image_url not in learned.scores
            if (answer := run.answer(item.image_url))
        }
        learned.scores |= _score(metric, model, pairs)
        _save(run, [*saved.values()])


def keep_scores(run: Run, urls: Container[str]) -> None:
    """Discards the learned metrics' scores of all other items."""
    if saved := saved_metrics(run):
        for learned in saved:
            learned.scores = {url: score for url, score in learned.scores.items() if url in urls}
        _save(run, saved)


def _save(run: Run, metrics: list[LearnedScores]) -> None:
    write_json(run.path / "metrics.json", _SAVED.dump_python(metrics))


def _score(metric: str, model: str, pairs: Mapping[str, tuple[str, str]]) -> dict[str, float]:
    if not pairs:
        return {}
    from telecine.evals.tasks.contextual import learned_metrics

    references, responses = zip(*pairs.values(), strict=True)
    scorer = {"bertscore": learned_metrics.bertscore, "bleurt": learned_metrics.bleurt}[metric]
    try:
        return dict(zip(pairs, scorer(model, references, responses), strict=True))
    except (OSError, ValueError) as error:
        raise TelecineError(
            f"{LEARNED[metric][0]} cannot use {model}: {first_line(error)}"
        ) from error
