"""Discards the verdicts, scores and ratings of answers and references that a run no longer has."""

from collections.abc import Collection, Container

from telecine.evals.files import write_json
from telecine.evals.store import RunFolder
from telecine.evals.tasks.contextual.assessment import model_name
from telecine.evals.tasks.contextual.dataset import Saved, save_items, saved_items
from telecine.evals.tasks.contextual.judging import keep_verdicts
from telecine.evals.tasks.contextual.metrics import keep_scores
from telecine.evals.tasks.contextual.ratings import read_ratings


def discard_stale(folder: RunFolder, items: list[Saved]) -> None:
    if not (folder.path / "items.json").exists():
        return  # Nothing has been assessed.
    references = {item.image_url: item.response for item in saved_items(folder)}
    answered = {item.image_url: item.response for item in items if folder.answer(item.image_url)}
    same = {url for url, reference in answered.items() if references.get(url) == reference}
    keep_verdicts(folder, same)
    keep_scores(folder, same)
    # People rate an answer, whatever the reference says.
    _keep_ratings(folder, references, answered)
    save_items(folder, items)


def _keep_ratings(folder: RunFolder, rated: Collection[str], urls: Container[str]) -> None:
    path = folder.path / "ratings.json"
    if not path.exists():
        return
    if kept := {url: mark for url, mark in read_ratings(path, None, rated).items() if url in urls}:
        write_json(path, {model_name(folder): kept})
    else:
        path.unlink()
