"""The options that `telecine eval contextual` shares with `telecine judge`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from telecine.errors import TelecineError
from telecine.evals.options import EndpointOptions, RunOptions, is_url
from telecine.options import Flag, Flags

# Each step of a long answer costs a server much the same for many items as for few.
_AT_ONCE, _AT_ONCE_FOR_A_URL = 128, 16
JUDGE_MAX_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class ItemRunOptions(RunOptions):
    """How a run of single items uses its servers."""

    at_once: Annotated[
        int | None,
        Flag(
            "Items in flight on each server.",
            min=1,
            max=256,
            show_default=f"{_AT_ONCE}, or {_AT_ONCE_FOR_A_URL} for a URL",
        ),
    ] = None

    def in_flight(self, addresses: Sequence[str]) -> int:
        default = _AT_ONCE_FOR_A_URL if any(map(is_url, addresses)) else _AT_ONCE
        return self.at_once or default


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """How the judge is asked. The flags begin with --judge-."""

    prompt: Annotated[Path | None, Flag("In place of telecine's rubric.", metavar="FILE")] = None
    image: Annotated[bool, Flag("Show the judge the image too.")] = False
    max_tokens: Annotated[
        int | None, Flag("The judge's longest reply.", min=1, show_default=str(JUDGE_MAX_TOKENS))
    ] = None
    endpoint: Annotated[EndpointOptions, Flags(prefix="judge-")] = field(
        default_factory=EndpointOptions
    )


@dataclass(frozen=True, kw_only=True)
class AssessmentOptions:
    """How a run's answers are scored."""

    judge: Annotated[
        str | None, Flag("HOST:PORT, or a URL.", heading="Judge", metavar="ADDRESS")
    ] = None
    judging: Annotated[JudgeOptions, Flags("Judge", prefix="judge-")] = field(
        default_factory=JudgeOptions
    )
    metrics: Annotated[
        Sequence[str],
        Flag(
            "bertscore or bleurt. Repeatable.",
            name="metric",
            heading="Other scores",
            metavar="NAME[=MODEL]",
        ),
    ] = ()
    ratings: Annotated[
        Path | None,
        Flag("People's ratings of the answers.", heading="Other scores", metavar="FILE"),
    ] = None

    def check(self) -> None:
        """Refuses an option of the judge when there is no judge."""
        if self.judge:
            return
        for name, value in (vars(self.judging) | vars(self.judging.endpoint)).items():
            if value and name != "endpoint":
                raise TelecineError(f"--judge-{name.replace('_', '-')} needs --judge")
