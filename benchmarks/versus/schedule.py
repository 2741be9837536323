"""Starts some systems, and puts all of a model's cases to them, since starts are slow."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.versus.cases import SLOW_SYSTEMS, Case, Row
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


def together(systems: Sequence[str], has_gpu: bool) -> list[list[str]]:
    """Close rivals take turns, so that a change in the machine's speed falls on both.

    On a GPU, each takes all the memory, so they run one after the other.
    """
    rivals = [name for name in systems if name not in SLOW_SYSTEMS and not has_gpu]
    return [rivals] * bool(rivals) + [[name] for name in systems if name not in rivals]


@dataclass(frozen=True)
class Schedule:
    cases: Sequence[Case]
    inputs: Inputs
    warm_up: Inputs
    results: Results

    def run(self, systems: Sequence[str], model: str, setup: Setup, repeats: int) -> None:
        """Systems that fail are marked so, and leave the later ones to run."""
        rows = [
            (case, row)
            for case in self.cases
            for row in case.rows
            if model in case.models and row.system in systems
        ]
        if "lmms-eval" in systems and not setup.lmms_eval_python:
            for case, row in rows:
                self.results.note(case, model, row, skipped="needs --lmms-eval-python")
            return
        try:
            with tempfile.TemporaryDirectory(dir=setup.workspace) as workspace:
                setup = replace(setup, workspace=Path(workspace))
                for restarted in False, True:
                    if due := [(case, row) for case, row in rows if bool(row.again) == restarted]:
                        self._sitting(model, setup, due, repeats)
        except (PeerFailed, TelecineError, subprocess.CalledProcessError) as error:
            print(f"{' or '.join(systems)} failed on {model}: {error}", file=sys.stderr)
            for case, row in rows:
                if self.results.count(case, model, row) < repeats:
                    self.results.note(case, model, row, failed=str(error))

    def _sitting(self, model: str, setup: Setup, due: list[tuple[Case, Row]], repeats: int) -> None:
        with ExitStack() as running:
            systems = {}
            for name in dict.fromkeys(row.system for _, row in due):
                print(f"Starting {name} on {model}", file=sys.stderr)
                system = systems[name] = running.enter_context(SYSTEMS[name](setup))
                self.results.settings[f"{name}, {model}"] = system.settings
                for case in {bool(case.frames): case for case, _ in due}.values():
                    little = replace(case, frames=case.frames and _WARM_UP_FRAMES, max_tokens=4)
                    with self.warm_up.job(little, f"warm-up/{case.name}", setup.workspace) as job:
                        system.answer(job)
            for repeat in range(repeats * max(case.runs_per_repeat for case, _ in due)):
                for case, row in due:
                    if repeat < repeats * case.runs_per_repeat:
                        self._time(systems[row.system], model, setup, case, row, repeat)

    def _time(
        self, system: System, model: str, setup: Setup, case: Case, row: Row, repeat: int
    ) -> None:
        files = f"{row.again}/{row.system}" if row.again else f"{case.name}/{row.name}"
        with self.inputs.job(case, f"{files}/{repeat}", setup.workspace) as job:
            outcome = row.run(system, job)
        self.results.add(case, model, row, outcome)
        print(f"  {case.name}, {row.name}: {outcome.seconds:.2f} s", file=sys.stderr)
