"""Scores a ConTextual run by its judges and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from telecine.evals import stats
from telecine.evals.report.notices import refused_fields
from telecine.evals.scoring import Metric, Outcome, Scorecard, Table, estimate
from telecine.evals.store import Run
from telecine.evals.tasks.contextual.dataset import Saved, category_rank, saved_items
from telecine.evals.tasks.contextual.judging import JudgeRun, judges_of, leading_judge
from telecine.evals.tasks.contextual.judgments import (
    EXPLANATION,
    OFFICIAL,
    STRICT,
    acceptance_json,
    outcome_of,
)
from telecine.evals.tasks.contextual.metrics import ROUGE, rouge_l, saved_metrics
from telecine.evals.tasks.contextual.published import published
from telecine.evals.tasks.contextual.ratings import Agreement, agreement_table, read_ratings

_FEWEST_FOR_A_PATTERN = 3
Scores = Mapping[str, float]  # By URL.


def score_answers(run: Run) -> Scorecard:
    items = sorted(saved_items(run), key=category_rank)
    scored = [item for item in items if item.response]
    judges = judges_of(run)
    judge = leading_judge(judges, scored)
    similarities: dict[str, Scores] = {ROUGE: _rouge_scores(run, scored)}
    similarities |= {each.name: each.scores for each in saved_metrics(run)}
    verdicts = {f"judge {each.name}": each.readable_verdicts(scored) for each in judges}
    outcomes = [_outcome(run, item, judge, similarities) for item in items]
    passed_over = judges[: judges.index(judge)] if judge else judges

    metrics = [STRICT, OFFICIAL] if judge else []
    if scored:
        for name in similarities:
            bounds = (0, 1) if name == ROUGE else stats.UNBOUNDED
            metrics.append(Metric(name, is_binary=False, bounds=bounds))
    tables: list[Table] = []
    summary: dict[str, Any] = {"judged": bool(judge)}
    if judge:
        summary["accuracy"] = acceptance_json([each for each in outcomes if each.reference])
    if len(judges) > 1:
        tables.append(_by_judge(verdicts, scored))
    path = run.path / "ratings.json"
    if path.exists():
        ratings = read_ratings(path, None, {item.image_url for item in items})
        agreements = {
            name: Agreement.of(scores, ratings)
            for name, scores in {**verdicts, **similarities}.items()
        }
        tables.append(agreement_table(agreements))
        summary["agreement"] = {name: asdict(each) for name, each in agreements.items()}
    if judge or not scored:
        tables += published(items, estimate(outcomes, STRICT))
    explanation = f"The judge is {judge.settings['model']}. {EXPLANATION} " if judge else ""
    return Scorecard(
        title=run.metadata.title or "ConTextual",
        conditions={run.setting("baseline") or "with_image": outcomes},
        metrics=metrics,
        explanation=f"{explanation}An item that failed has a {ROUGE} of 0." if scored else "",
        notices=[
            *(_mute_notice(each, scored) for each in passed_over),
            *_notices(run, items, outcomes, judge),
            *_unscored(similarities),
        ],
        tables=tables,
        settings={"judge": judge.settings if judge else None},
        summary=summary,
    )


def _rouge_scores(run: Run, items: Sequence[Saved]) -> Scores:
    scores = {}
    for item in items:
        if answer := run.answer(item.image_url):
            scores[item.image_url] = rouge_l(item.response, answer.text)
    return scores


def _outcome(
    run: Run, item: Saved, judge: JudgeRun | None, similarities: Mapping[str, Scores]
) -> Outcome:
    url = item.image_url
    answer = run.answer(url)
    verdict = judge.verdict(url) if judge and item.response else None
    outcome = outcome_of(item, verdict.accepted if verdict else None, answer.text if answer else "")
    status, scores = outcome.status, {}
    if not answer:
        status = "failed"
    elif verdict and verdict.accepted is None:
        status = "unreadable"
    if item.response:
        # BLEURT has no floor to give a failed item, so the learned metrics leave it out.
        scores = {ROUGE: 0.0}
        scores |= {name: each[url] for name, each in similarities.items() if url in each}
        if judge:
            scores |= outcome.scores
    notes = {"judge": verdict.reasoning} if verdict else {}
    return replace(outcome, status=status, scores=scores, notes=notes)


def _by_judge(verdicts: Mapping[str, Mapping[str, bool]], items: Sequence[Saved]) -> Table:
    rows = []
    for name, marks in verdicts.items():
        share = stats.proportion((i.image_url, marks.get(i.image_url, False)) for i in items)
        rows.append([name, f"{len(marks)} of {len(items)}", share if marks else None])
    caption = "The last judge used is first. The first with verdicts gives the other figures."
    return Table("By judge", ["", "verdicts", STRICT.name], rows, caption, "bars")


def _mute_notice(judge: JudgeRun, items: Sequence[Saved]) -> str:
    cause = next(iter(judge.failures.values()), f"its replies are in judges/{judge.name}")
    return (
        f"The judge {judge.settings['model']} gave no readable verdict, and is left out of the "
        f"scores: {cause}.{_cut_off_hint(judge, [item.image_url for item in items])}"
    )


def _cut_off_hint(judge: JudgeRun, urls: Sequence[str]) -> str:
    count = sum(map(judge.is_cut_off, urls))
    return f" {count} were cut off by --judge-max-tokens." if count else ""


def _unscored(similarities: Mapping[str, Scores]) -> Iterator[str]:
    for name, scores in similarities.items():
        if count := len(similarities[ROUGE].keys() - scores.keys()):
            yield f"{name} leaves out {count} newer answers: give its --metric again."


def _notices(
    run: Run, items: Sequence[Saved], outcomes: Sequence[Outcome], judge: JudgeRun | None
) -> Iterator[str]:
    scored = [outcome for outcome in outcomes if outcome.reference]
    if missing := sum(not (item.image or run.answer(item.image_url)) for item in items):
        yield f"{missing} of {len(items)} images are missing, and their items are not accepted."
    if not scored:
        yield "The table has no references, so nothing is scored. The submission is responses.json."
    elif len(scored) < len(items):
        yield f"Only {len(scored)} of the {len(items)} items have a reference, and are scored."
    if scored and not judge:
        yield f"This run is not judged, and {ROUGE} is not acceptance. See telecine judge."
    if judge:
        yield from refused_fields(judge.settings, "The judge")
        if unread := [outcome.id for outcome in scored if outcome.status == "unreadable"]:
            yield (
                f"{len(unread)} of {len(scored)} verdicts were unreadable, also when asked again, "
                f"and count as not accepted.{_cut_off_hint(judge, unread)}"
            )
        if len(scored) >= _FEWEST_FOR_A_PATTERN and all(o.status == "correct" for o in scored):
            yield "The judge accepted every answer: read its reasoning before trusting it."
        if waiting := sum(outcome.status == "not judged" for outcome in scored):
            cause = next(iter(judge.failures.values()), "they came after the judging")
            yield f"{waiting} answers have no verdict, and count as not accepted: {cause}"
    if baseline := run.setting("baseline"):
        yield (
            f"This is the {baseline} baseline: the model was given text in place of each image. "
            "Making that text is not in the throughput."
        )
    if run.setting("captioner"):
        captions = Run(run.path / "captions")
        if cut := sum(map(captions.is_cut_off, captions.latest)):
            limit = captions.settings["max_tokens"]
            yield f"{cut} of {len(captions.latest)} captions were cut off at {limit} tokens."
