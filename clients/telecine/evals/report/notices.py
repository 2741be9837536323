"""What is wrong with a run, for the top of its report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from telecine.evals.files import abbreviate
from telecine.evals.scoring import Outcome, Scorecard, label
from telecine.evals.store import Record, Run

_NAMED_CAUSES = 5
_NOTABLE_SHARE = 0.25
_FEWEST_FOR_A_PATTERN = 4


def notices(run: Run, scorecard: Scorecard, failures: Mapping[str, str]) -> Iterator[str]:
    yield from _failures(run, failures)
    yield from _asked_again(run, scorecard)
    yield from refused_fields(run.settings, "The endpoint")
    for condition, outcomes in scorecard.conditions.items():
        where = f" {label(condition)}" if len(scorecard.conditions) > 1 else ""
        yield from _cut_off(run, outcomes, where)
        yield from _unreadable(outcomes, where)
        yield from _one_letter(outcomes, where)
    servers = [server for attempt in run.attempts.values() for server in attempt.servers]
    for name in "engine", "device", "model_revision":
        values = {getattr(server, name) for server in servers} - {""}
        if len(values) > 1:
            named = ", ".join(sorted(values))
            yield f"The answers come from more than one {label(name)}: {named}."
    yield from scorecard.notices


def _failures(run: Run, failures: Mapping[str, str]) -> Iterator[str]:
    if failures:
        examples = {cause: item for item, cause in reversed(list(failures.items()))}
        yield f"{len(failures)} questions failed and count as wrong. The same command retries them."
        for cause, count in Counter(failures.values()).most_common(_NAMED_CAUSES):
            record = run.latest.get(examples[cause])
            request = f" (request {record.request_id})" if record and record.request_id else ""
            yield f"{count} such as {examples[cause]}: {cause}{request}"


def _asked_again(run: Run, scorecard: Scorecard) -> Iterator[str]:
    withdrawn = {record.id: record for record in run.history if record.changed}
    keys = (key for outcome in scorecard.outcomes for key in outcome.record_ids if key in withdrawn)
    if again := [withdrawn[key] for key in keys if run.answer(key) and not run.latest[key].is_copy]:
        yield f"{len(again)} questions were asked again: {describe_changes(again)}."


def describe_changes(withdrawals: Iterable[Record]) -> str:
    """Such as "the video changed for 001, 002"."""
    groups = defaultdict[str, dict[str, None]](dict)
    for record in withdrawals:
        for name in record.changed:
            groups[name][record.group] = None
    return "; ".join(
        f"the {name} changed for {abbreviate(sorted(ids))}" for name, ids in groups.items()
    )


def refused_fields(settings: Mapping[str, Any], who: str) -> Iterator[str]:
    if refused := settings.get("endpoint_refused"):
        changes = ", ".join(f"{name} was {change}" for name, change in refused.items())
        yield f"{who} refused some of the request's fields, so {changes}."


def _cut_off(run: Run, outcomes: Sequence[Outcome], where: str) -> Iterator[str]:
    keys = [key for outcome in outcomes for key in outcome.record_ids]
    if count := sum(map(run.is_cut_off, keys)):
        yield (
            f"{count} of {len(keys)} answers{where} were cut off by --max-tokens. "
            "Scores and results files take them as they stand."
        )


def _unreadable(outcomes: Sequence[Outcome], where: str) -> Iterator[str]:
    unreadable = [o for o in outcomes if o.status == "unreadable" and o.options]
    if unreadable and len(unreadable) >= _NOTABLE_SHARE * len(outcomes):
        share = f"{len(unreadable)} of {len(outcomes)}"
        yield f"{share} answers{where} name no option, and count as wrong."
    blank = [o for o in outcomes if o.status != "failed" and not (o.options or o.response.strip())]
    if blank and len(blank) >= _NOTABLE_SHARE * len(outcomes):
        yield f"{len(blank)} of {len(outcomes)} answers{where} are empty."


def _one_letter(outcomes: Sequence[Outcome], where: str) -> Iterator[str]:
    """Warns if most answers have one letter, and far more of them than the right answers."""
    read = [outcome for outcome in outcomes if outcome.letter]
    for letter, count in Counter(outcome.letter for outcome in read).most_common(1):
        right = sum(outcome.reference == letter for outcome in read)
        is_most = count > len(read) / 2 and len(read) >= _FEWEST_FOR_A_PATTERN
        is_luck = count - right <= _FEWEST_FOR_A_PATTERN and count < len(read)
        if is_most and not is_luck and count - right >= _NOTABLE_SHARE * len(read):
            yield (
                f"{count} of the {len(read)} readable answers{where} are {letter}, which is right "
                f"for {right}: the model may be ignoring the questions."
            )
