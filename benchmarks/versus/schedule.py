"""Starts one system at a time, and puts all of a model's cases to it, since starts are slow."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.versus.cases import Case, Row
from benchmarks.versus.inputs.jobs import Inputs
from benchmarks.versus.results import Results
from benchmarks.versus.systems import lmms_eval, telecine_serve, vllm_serve
from benchmarks.versus.systems.process import PeerFailed
from benchmarks.versus.work import Setup, System
from telecine.errors import TelecineError

SYSTEMS: dict[str, Callable[[Setup], AbstractContextManager[System]]] = {
    "telecine": telecine_serve.start,
    "vllm-best": partial(vllm_serve.start, at_best=True),
    "lmms-eval": lmms_eval.start,
    "vllm-defaults": partial(vllm_serve.start, at_best=False),
}
_WARM_UP_FRAMES = 4


@dataclass(frozen=True)
class Schedule:
    cases: Sequence[Case]
    inputs: Inputs
    warm_up: Inputs
    results: Results

    def run(self, system: str, model: str, setup: Setup, repeats: int) -> None:
        """A system that fails is marked so, and leaves the others to run."""
        rows = [
            (case, row)
            for case in self.cases
            for row in case.rows
            if model in case.models and row.system == system
        ]
        if system == "lmms-eval" and not setup.lmms_eval_python:
            for case, row in rows:
                self.results.note(case, model, row, skipped="needs --lmms-eval-python")
            return
        try:
            with tempfile.TemporaryDirectory(dir=setup.workspace) as workspace:
                setup = replace(setup, workspace=Path(workspace))
                for restarted in False, True:
                    if due := [(case, row) for case, row in rows if bool(row.again) == restarted]:
                        self._sitting(system, model, setup, due, repeats)
        except (PeerFailed, TelecineError, subprocess.CalledProcessError) as error:
            print(f"{system} failed on {model}: {error}", file=sys.stderr)
            for case, row in rows:
                if self.results.count(case, model, row) < repeats:
                    self.results.note(case, model, row, failed=str(error))

    def _sitting(
        self, name: str, model: str, setup: Setup, due: list[tuple[Case, Row]], repeats: int
    ) -> None:
        print(f"Starting {name} on {model}", file=sys.stderr)
        with SYSTEMS[name](setup) as system:
            self.results.settings[f"{name}, {model}"] = system.settings
            for case in {bool(case.frames): case for case, _ in due}.values():
                little = replace(case, frames=case.frames and _WARM_UP_FRAMES, max_tokens=4)
                with self.warm_up.job(little, f"warm-up/{case.name}", setup.workspace) as job:
                    system.answer(job)
            # Rows take turns, so that a change in the machine's speed falls on all of them.
            for repeat in range(repeats * max(case.runs_per_repeat for case, _ in due)):
                for case, row in due:
                    if repeat >= repeats * case.runs_per_repeat:
                        continue
                    files = f"{row.again}/{name}" if row.again else f"{case.name}/{row.name}"
                    with self.inputs.job(case, f"{files}/{repeat}", setup.workspace) as job:
                        outcome = row.run(system, job)
                    self.results.add(case, model, row, outcome)
                    print(f"  {case.name}, {row.name}: {outcome.seconds:.2f} s", file=sys.stderr)
