"""Gathers the measurements, and writes their medians after each one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import spread
from benchmarks.versus.cases import Case, Row
from benchmarks.versus.inputs.tiny_models import TINY_MODELS
from benchmarks.versus.same_work import cache_faults, differences
from benchmarks.versus.work import Outcome
from telecine.evals.files import write_json

Key = tuple[str, str, str]  # The case, the model and the row.


class Results:
    def __init__(self, path: Path, cases: Sequence[Case], about: dict[str, Any]) -> None:
        self._path, self._cases, self._about = path, cases, about
        self._outcomes = defaultdict[Key, list[Outcome]](list)
        self._notes = defaultdict[Key, dict[str, str]](dict)
        self.settings: dict[str, dict[str, object]] = {}

    def add(self, case: Case, model: str, row: Row, outcome: Outcome) -> None:
        self._outcomes[case.name, model, row.name].append(outcome)
        write_json(self._path, self.summary())

    def note(self, case: Case, model: str, row: Row, **why: str) -> None:
        """Why the row was `skipped`, or `failed`."""
        self._notes[case.name, model, row.name] |= why
        write_json(self._path, self.summary())

    def count(self, case: Case, model: str, row: Row) -> int:
        return len(self._outcomes[case.name, model, row.name])

    def summary(self) -> dict[str, Any]:
        cases = [self._case(case, model) for case in self._cases for model in case.models]
        return self._about | {"systems": self.settings, "cases": cases}

    def _case(self, case: Case, model: str) -> dict[str, Any]:
        ours = self._outcomes[case.name, model, case.rows[0].name]
        rows = {row.name: self._row(case, model, row, ours) for row in case.rows}
        first = rows[case.rows[0].name]
        for row in case.rows:
            if row.target and ours and "seconds" in (other := rows[row.name]):
                ratio = row.target.ratio(first["seconds"]["median"], other["seconds"]["median"])
                # A ratio of unlike work meets no target, and misses none.
                met = None if first["faults"] or other["faults"] else row.target.is_met(ratio)
                other |= {"ratio": round(ratio, 3), "target": str(row.target), "met": met}
        about = {"case": case.name, "title": case.title, "model": model, "frames": case.frames}
        rows = {name: row for name, row in rows.items() if row}
        return about | {"max_tokens": case.max_tokens, "rows": rows}

    def _row(self, case: Case, model: str, row: Row, ours: list[Outcome]) -> dict[str, Any]:
        key = case.name, model, row.name
        if not (outcomes := self._outcomes[key]):
            return dict(self._notes[key])
        reference, faults = (ours or outcomes)[0].replies, []
        for outcome in outcomes:
            faults += cache_faults(outcome, row.found_in)
            faults += differences(reference, outcome.replies, model not in TINY_MODELS)
        return self._notes[key] | {
            "seconds": spread([outcome.seconds for outcome in outcomes]),
            "faults": list(dict.fromkeys(faults)),
            "details": {
                name: round(median(outcome.details.get(name, 0) for outcome in outcomes), 4)
                for name in outcomes[0].details
            },
            "first_run": [asdict(reply) for reply in outcomes[0].replies],
        }


def is_sound(summary: dict[str, Any]) -> bool:
    rows = (row for case in summary["cases"] for row in case["rows"].values())
    return not any(row.get("faults") or row.get("failed") for row in rows)
