"""What a ConTextual run's answers come to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from telecine.evals import stats
from telecine.evals.scoring import Metric, Outcome, Scorecard, Status, Table, estimate
from telecine.evals.store import Run
from telecine.evals.tasks.contextual.dataset import Saved, category_rank, saved_items
from telecine.evals.tasks.contextual.judging import Judged, judges_of
from telecine.evals.tasks.contextual.judgments import EXPLANATION, Acceptance
from telecine.evals.tasks.contextual.metrics import ROUGE, kept_metrics, rouge_l
from telecine.evals.tasks.contextual.published import published
from telecine.evals.tasks.contextual.ratings import Agreement, agreement_table, read_ratings

STRICT, OFFICIAL = Metric("strict acceptance"), Metric("official acceptance")
_FEWEST_FOR_A_PATTERN = 3
Scores = Mapping[str, float]  # By URL.


def findings(run: Run) -> Scorecard:
    items = sorted(saved_items(run), key=category_rank)
    scored, judges = [item for item in items if item.response], judges_of(run)
    judge = judges[0] if judges else None
    answers = {i.image_url: (i.response, a.text) for i in scored if (a := run.answer(i.image_url))}
    metrics: dict[str, Scores] = {ROUGE: {url: rouge_l(*pair) for url, pair in answers.items()}}
    metrics |= {each.name: each.scores for each in kept_metrics(run)}
    verdicts = {f"judge {each.name}": _readable(each, scored) for each in judges}
    outcomes = [_outcome(run, item, judge, metrics) for item in items]

    measures = [STRICT, OFFICIAL] if judge else []
    for name in metrics if scored else ():
        measures.append(Metric(name, False, (0, 1) if name == ROUGE else stats.ANY))
    tables: list[Table] = []
    summary: dict[str, Any] = {"judged": bool(judge)}
    if judge:
        summary["accuracy"] = Acceptance.of(scored, _readable(judge, scored)).as_json()
    if len(judges) > 1:
        tables.append(_by_judge(verdicts, scored))
    if (path := run.path / "ratings.json").exists():
        ratings = read_ratings(path, None, {item.image_url for item in items})
        agreements = {n: Agreement.of(each, ratings) for n, each in {**verdicts, **metrics}.items()}
        tables.append(agreement_table(agreements))
        summary["agreement"] = {name: asdict(each) for name, each in agreements.items()}
    if judge or not scored:
        tables += published(items, estimate(outcomes, STRICT))
    explanation = f"The judge is {judge.settings['model']}. {EXPLANATION} " if judge else ""
    return Scorecard(
        title=run.about.title or "ConTextual",
        conditions={run.setting("baseline") or "with_image": outcomes},
        measures=measures,
        explanation=f"{explanation}An item that failed has a {ROUGE} of 0." if scored else "",
        notices=list(_notices(run, items, outcomes, judge)),
        tables=tables,
        settings={"judge": judge and judge.settings},
        summary=summary,
    )


def _readable(judge: Judged, items: Sequence[Saved]) -> dict[str, bool]:
    verdicts = {item.image_url: judge.verdict(item.image_url) for item in items}
    return {url: v.accepted for url, v in verdicts.items() if v and v.accepted is not None}


def _outcome(run: Run, item: Saved, judge: Judged | None, metrics: Mapping[str, Scores]) -> Outcome:
    url, scores, notes = item.image_url, {}, {}
    answer = run.answer(url)
    status: Status = "not judged" if answer else "failed"
    if item.response:
        # BLEURT has no floor to give a failed item, so the learned metrics leave it out.
        scores = {ROUGE: 0.0} | {name: each[url] for name, each in metrics.items() if url in each}
    if item.response and judge:
        scores[STRICT.name] = 0.0
        if verdict := judge.verdict(url):
            notes["judge"], status = verdict.reasoning, "unreadable"
            if verdict.accepted is not None:
                status = "correct" if verdict.accepted else "wrong"
                scores |= dict.fromkeys((STRICT.name, OFFICIAL.name), float(verdict.accepted))
    return Outcome(
        id=url,
        record_id=url,
        group=url,
        labels={"category": item.category},
        question=item.instruction,
        reference=item.response,
        response=answer.text if answer else "",
        status=status,
        scores=scores,
        notes=notes,
    )


def _by_judge(verdicts: Mapping[str, Mapping[str, bool]], items: Sequence[Saved]) -> Table:
    rows = []
    for name, marks in verdicts.items():
        share = stats.proportion((i.image_url, marks.get(i.image_url, False)) for i in items)
        rows.append([name, f"{len(marks)} of {len(items)}", share])
    caption = "The first judge was used last, and gives the report's other figures."
    return Table("By judge", ["", "verdicts", STRICT.name], rows, caption, "bars")


def _notices(
    run: Run, items: Sequence[Saved], outcomes: Sequence[Outcome], judge: Judged | None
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
        if unread := sum(outcome.status == "unreadable" for outcome in scored):
            yield (
                f"{unread} of {len(scored)} verdicts were unreadable, also when asked again, "
                "and count as not accepted."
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
