"""Terminal output that the benchmarks share."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from telecine.evals.throughput import Throughput

_NAMED_CAUSES = 5


def plain(text: str) -> Text:
    """Users' text, with no effect as markup or as terminal control codes."""
    return Text("".join(c if c.isprintable() else " " for c in text))


def table(title: str, first: str, *others: str, caption: str | None = None) -> Table:
    return Table(
        Column(first, overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in others),
        title=plain(title),
        caption=caption,
        title_justify="left",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        min_width=72,
        padding=(0, 1, 0, 0),
    )


def throughput_table(speed: "Throughput") -> Table:
    result = table(
        "Throughput", "", "", caption="Stages overlap, so their seconds exceed the run's."
    )
    result.show_header = False
    hits = ", ".join(f"{count} {source}" for source, count in speed.visual_cache.items())
    latency = ", ".join(f"{rank} {value:.2f}" for rank, value in speed.latency_seconds.items())
    result.add_row("Answers", f"{speed.questions} in {speed.seconds:.1f} s")
    result.add_row("Questions/s", f"{speed.questions_per_second:.2f}")
    result.add_row("Hours of video/s", f"{speed.video_hours_per_second:.4f}")
    result.add_row("Prompt tokens/s", f"{speed.prompt_tokens_per_second:.0f}")
    result.add_row("Generated tokens/s", f"{speed.generated_tokens_per_second:.1f}")
    result.add_row("Latency, s", latency)
    result.add_row("Visual-token cache", hits)
    result.add_row(
        "Shared prefill, tokens", f"{speed.cached_prompt_tokens} of {speed.prompt_tokens}"
    )
    result.add_section()
    result.add_row("Seconds by stage", style="bold")
    for stage, seconds in speed.stage_seconds.items():
        result.add_row(plain(f"  {stage}"), f"{seconds:.2f}")
    return result


def failure_lines(failures: Mapping[str, str]) -> list[Text]:
    if not failures:
        return []
    examples = {cause: item for item, cause in reversed(list(failures.items()))}
    heading = f"{len(failures)} questions failed and count as wrong. The same command retries them."
    return [Text(heading, style="bold red")] + [
        plain(f"  {count} such as {examples[cause]}: {cause}")
        for cause, count in Counter(failures.values()).most_common(_NAMED_CAUSES)
    ]
