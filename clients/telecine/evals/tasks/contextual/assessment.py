"""All that happens to a run's answers once they exist: judging, metrics and the official files."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from telecine.errors import TelecineError
from telecine.evals.backends.connection import Connection, connect
from telecine.evals.files import write_json
from telecine.evals.report.files import write_report
from telecine.evals.report.report import Report
from telecine.evals.store import Run, RunFolder, open_run
from telecine.evals.tasks.contextual.dataset import Instruction, saved_items
from telecine.evals.tasks.contextual.judging import Judge, judge_all, judges_of, leading_judge
from telecine.evals.tasks.contextual.metrics import add_metrics, parse_metrics
from telecine.evals.tasks.contextual.options import AssessmentOptions, ItemRunOptions
from telecine.evals.tasks.contextual.ratings import read_ratings


class Assessment:
    """An assessment scores a run's answers with a judge, learned metrics and people's ratings."""

    def __init__(self, options: AssessmentOptions, run_options: ItemRunOptions) -> None:
        options.check()
        self.judge = None
        if options.judge:
            target = run_options.target([options.judge], options.judging.endpoint, "judge-")
            self.judge = Judge.of(target, options.judging)
        self.metrics = parse_metrics(options.metrics)
        self.ratings = options.ratings
        self._connection: Connection | None = None
        self._ratings: dict[str, float] | None = None

    async def prepare(
        self, items: Sequence[Instruction], model: str, exit_stack: AsyncExitStack
    ) -> None:
        """Raises every mistake that can be found before any question is asked."""
        if (self.judge or self.metrics or self.ratings) and not any(i.response for i in items):
            raise TelecineError(
                "the table has no references in a response column, so its answers cannot be "
                "scored here: run it with no judge, metric or ratings, and submit responses.json"
            )
        if self.ratings:
            self._ratings = read_ratings(self.ratings, model, {item.image_url for item in items})
        if self.judge:
            self._connection = await exit_stack.enter_async_context(connect(self.judge.target))
            await self._connection.check_judge(self.judge.max_tokens)

    async def apply(self, folder: RunFolder) -> None:
        items, model = saved_items(folder), model_name(folder)
        answers = {item.image_url: folder.answer(item.image_url) for item in items}
        responses = {url: answer.text if answer else "" for url, answer in answers.items()}
        write_json(folder.path / "responses.json", {model: responses})
        if self._ratings:
            write_json(folder.path / "ratings.json", {model: self._ratings})
        if self.judge and self._connection:
            await judge_all(self.judge, self._connection, items, folder)
        if judged := leading_judge(judges_of(folder), items):
            # An item left out would drop from the leaderboard's denominator, and raise the score.
            verdicts = judged.readable_verdicts(items)
            marks = {i.image_url: int(verdicts.get(i.image_url, 0)) for i in items if i.response}
            write_json(folder.path / "judgments.json", {model: marks})
        else:
            (folder.path / "judgments.json").unlink(missing_ok=True)
        add_metrics(folder, items, self.metrics)


def model_name(run: Run) -> str:
    return run.metadata.server.model if run.metadata.server else "model"


async def assess(path: Path, assessment: Assessment) -> Report:
    """Assesses a finished run. The model that answered is not needed."""
    run = Run(path)
    if run.settings.get("benchmark") != "contextual":
        raise TelecineError(f"{path} is not a ConTextual run, and only those have a judge")
    async with AsyncExitStack() as exit_stack:
        await assessment.prepare(saved_items(run), model_name(run), exit_stack)
        with open_run(path, {}, {}) as folder:
            await assessment.apply(folder)
            return write_report(folder)
