"""A run's report, apart from how it is shown."""

from dataclasses import dataclass

from telecine.evals.report import accuracy, run_tables
from telecine.evals.report.notices import notices
from telecine.evals.scoring import Scorecard, Table
from telecine.evals.store import Run
from telecine.evals.task import read_findings
from telecine.evals.throughput import Throughput, measure


@dataclass(frozen=True, repr=False)  # asyncio.run would spell out every answer.
class Report:
    run: Run
    findings: Scorecard
    speed: Throughput
    notices: list[str]
    overview: Table
    scores: list[Table]
    throughput: Table
    replicas: Table | None
    stages: Table
    provenance: Table

    @classmethod
    def of(cls, run: Run) -> "Report":
        findings, speed = read_findings(run), measure(run.history, run.attempts)
        return cls(
            run,
            findings,
            speed,
            list(notices(run, findings)),
            accuracy.overview(findings),
            [*accuracy.breakdowns(findings), *findings.tables],
            run_tables.throughput_table(speed),
            run_tables.replica_table(speed),
            run_tables.stage_table(speed),
            run_tables.provenance_table(run, findings),
        )

    @property
    def model(self) -> str:
        if not (info := self.run.about.server):
            return ""
        return f"{info.model} on {', '.join(filter(None, (info.engine, info.device, info.dtype)))}"

    @property
    def tables(self) -> list[Table]:
        speed = filter(None, (self.throughput, self.replicas, self.stages))
        return [self.overview, *self.scores, *speed, self.provenance]
