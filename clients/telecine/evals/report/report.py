"""A run's report, apart from how it is shown."""

from dataclasses import dataclass

from telecine.evals.report import accuracy, run_tables
from telecine.evals.report.notices import notices
from telecine.evals.scoring import Scorecard, Table
from telecine.evals.store import Run
from telecine.evals.task import score_run
from telecine.evals.throughput import Throughput, measure


@dataclass(frozen=True, repr=False)  # asyncio.run calls repr, which would be slow.
class Report:
    """A report holds a run's scores and speed, and the tables that show them."""

    run: Run
    scorecard: Scorecard
    speed: Throughput
    failures: dict[str, str]  # Why each question that has no answer has none, by its record's id.
    notices: list[str]
    overview: Table
    scores: list[Table]
    throughput: Table
    replicas: Table | None
    stages: Table
    provenance: Table

    @classmethod
    def of(cls, run: Run) -> "Report":
        scorecard = score_run(run)
        repeats = {key for outcome in scorecard.outcomes for key in outcome.repeat_ids}
        speed = measure(run.history, run.attempts, repeats)
        keys = (key for outcome in scorecard.outcomes for key in outcome.record_ids)
        failures = {key: cause for key in keys if (cause := run.failure(key))}
        return cls(
            run,
            scorecard,
            speed,
            failures,
            list(notices(run, scorecard, failures)),
            accuracy.overview_table(scorecard, run.is_cut_off),
            [*accuracy.breakdown_tables(scorecard), *scorecard.tables],
            run_tables.throughput_table(speed),
            run_tables.replica_table(speed),
            run_tables.stage_table(speed),
            run_tables.provenance_table(run, scorecard),
        )

    @property
    def model(self) -> str:
        info = self.run.metadata.server
        if not info:
            return ""
        return f"{info.model} on {', '.join(filter(None, (info.engine, info.device, info.dtype)))}"

    @property
    def tables(self) -> list[Table]:
        speed = filter(None, (self.throughput, self.replicas, self.stages))
        return [self.overview, *self.scores, *speed, self.provenance]
