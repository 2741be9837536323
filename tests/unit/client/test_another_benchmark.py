"""A whole benchmark that is not multiple choice. It gets a command, the runner and the report."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from telecine import Message
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.options import ModelOptions, RunOptions
from telecine.evals.scoring import Metric, Outcome, Scorecard
from telecine.evals.task import Benchmark
from telecine.options import Flag, Flags, record
from tests.support.evals import endpoint, figures, load, prompts, register

SUMS = {"1+1": "2", "2+3": "5"}


@dataclass(frozen=True)
class Options:
    ending: Annotated[str, Flag("Follows each sum.")] = ""
    model: Annotated[ModelOptions, Flags("Model", record=False)] = field(
        default_factory=ModelOptions
    )
    generation: Annotated[Generation, Flags("Generation")] = field(default_factory=Generation)


class Sums(Benchmark):
    name, title, origin = "sums", "Sums", "built in"
    options_type = Options

    def __init__(self, data, options):
        self.options = options
        self.target = RunOptions().target(options.model.servers, options.model.endpoint)

    def settings(self):
        return record(self.options)

    async def groups(self, connection, folder):
        groups = []
        for key in SUMS:
            query = partial(
                self.options.generation.query, key, [Message(key + self.options.ending)]
            )
            groups.append(Group(key, 0, [Item.asking(key, query)]))
        return groups

    @classmethod
    def score(cls, run):
        outcomes = []
        for key, right in SUMS.items():
            said = run.answer(key).text
            status, scores = "correct" if said == right else "wrong", {"accuracy": said == right}
            outcomes.append(Outcome(key, key, key, {}, key, right, said, status, scores))
        return Scorecard("Sums", {"plain": outcomes}, [Metric("accuracy")])


def test_it_runs_and_is_reported(cli, run, monkeypatch):
    register(monkeypatch, Sums)
    with endpoint(lambda text: "2") as served:
        cli("eval", "sums", ".", "--out", run, "--server", served.url, "--ending", "=")
    assert figures(run) == {("plain", "accuracy", ""): 0.5}
    assert "2+3" in (run / "report.html").read_text()
    assert prompts(run)["2+3"] == "2+3="
    assert load(run, "run.json")["settings"]["ending"] == "="
