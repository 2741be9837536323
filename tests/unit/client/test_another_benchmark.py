"""This module is a whole benchmark, and gets the runner, the run folder and the report."""

import sys
from functools import partial

from telecine import Message
from telecine.evals.backends.model import Target
from telecine.evals.evaluation import evaluate
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.scoring import Metric, Outcome, Scorecard
from telecine.evals.task import BENCHMARKS, Benchmark
from tests.support.evals import endpoint, figures

SUMS = {"1+1": "2", "2+3": "5"}


class Sums(Benchmark):
    title, data = "Sums", "built in"

    def settings(self):
        return {"benchmark": "sums"}

    async def groups(self, connection, folder):
        queries = {key: partial(Generation(4).query, key, [Message(key)]) for key in SUMS}
        return [Group(key, 0, [Item.asking(key, query)]) for key, query in queries.items()]

    async def finish(self, folder):
        pass


def findings(run):
    outcomes = []
    for key, right in SUMS.items():
        said = run.answer(key).text
        status, scores = "correct" if said == right else "wrong", {"accuracy": said == right}
        outcomes.append(Outcome(key, key, key, {}, key, right, said, status, scores))
    return Scorecard("Sums", {"plain": outcomes}, [Metric("accuracy")])


async def test_it_runs_and_is_reported(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sums", sys.modules[__name__])
    monkeypatch.setitem(BENCHMARKS, "sums", "sums")
    with endpoint(lambda text: "2") as served:
        await evaluate(Sums(), Target([served.url]), run)
    assert figures(run) == {("plain", "accuracy", ""): 0.5}
    assert "2+3" in (run / "report.html").read_text()
