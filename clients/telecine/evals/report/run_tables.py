"""Tables of how a run went: its speed, and all that is needed to repeat it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

from telecine.evals.scoring import Scorecard, Table, label
from telecine.evals.store import Run
from telecine.evals.throughput import Throughput


def throughput_table(speed: Throughput) -> Table:
    latency = ", ".join(f"{rank} {value:.2f}" for rank, value in speed.latency_seconds.items())
    asked = f", to {speed.questions} questions," if speed.answers != speed.questions else ""
    rows = [
        ("Answers", f"{speed.answers}{asked} in {speed.seconds:.1f} s"),
        ("Questions/s", f"{speed.questions_per_second:.2f}"),
        ("Prompt tokens/s", f"{speed.prompt_tokens_per_second:.0f}"),
        ("Generated tokens/s", f"{speed.generated_tokens_per_second:.1f}"),
        ("Latency, s", latency),
        ("Shared prefill, tokens", f"{speed.cached_prompt_tokens} of {speed.prompt_tokens}"),
    ]
    if speed.video_hours_per_second:
        rows.insert(2, ("Hours of video/s", f"{speed.video_hours_per_second:.4f}"))
    if any(speed.visual_cache.values()):
        hits = ", ".join(f"{count} {source}" for source, count in speed.visual_cache.items())
        rows.append(("Visual-token cache", f"{speed.cache_state}: {hits}"))
    return Table("Throughput", ["", ""], rows)


def replica_table(speed: Throughput) -> Table | None:
    rows = [
        (name, f"{each.questions / speed.answers:.0%}", *map(str, astuple(each)))
        for name, each in speed.replicas.items()
    ]
    columns = ["", "Share", "Answers", "Videos or images", "Cache misses", "Prompt tokens"]
    return Table("Replicas", columns, rows) if rows else None


def stage_table(speed: Throughput) -> Table:
    rows = [(stage, f"{seconds:.2f}") for stage, seconds in speed.stage_seconds.items()]
    caption = "Stages overlap, so their seconds exceed the run's."
    return Table("Seconds by stage", ["", ""], rows, caption)


def provenance_table(run: Run, scorecard: Scorecard) -> Table:
    facts = [
        ("data", run.metadata.data),
        *_observed(run),
        *{**run.settings, **scorecard.settings}.items(),
    ]
    if run.metadata.server:
        server = vars(run.metadata.server) | {"replicas": len(run.metadata.server.replicas) or None}
        facts += [(f"server {name}", value) for name, value in server.items()]
    for number, attempt in run.attempts.items():
        servers = [
            " ".join(filter(None, (each.engine, each.device, each.version, each.model_revision)))
            for each in attempt.servers
        ]
        details = attempt.model_dump() | {"seconds": round(attempt.seconds, 1), "servers": servers}
        facts.append((f"sitting {number}", details))
    rows = [(label(name), _text(value)) for name, value in facts if value not in ("", {}, None)]
    return Table("To repeat this run", ["", ""], rows, is_detail=True)


def _observed(run: Run) -> Iterator[tuple[str, Any]]:
    """What the model was really given, which the settings may leave to its own rule."""
    answers = [record.answer for record in run.latest.values() if record.answer]
    media = [each for answer in answers for each in answer.receipt.media]
    plans = [each.plan for each in media if each.plan]
    yield "frames seen", _span(len(plan.frame_indices) for plan in plans)
    yield "pixels of a frame, before the model's resizing", _span(p.width * p.height for p in plans)
    yield "visual tokens", _span(each.visual_tokens for each in media if each.visual_tokens)
    yield "prompt tokens", _span(answer.receipt.prompt_tokens for answer in answers)


def _span(values: Iterable[int]) -> str:
    """Such as "8", or "8 to 32"."""
    ordered = sorted(set(values))
    if len(ordered) > 1:
        return f"{ordered[0]} to {ordered[-1]}"
    return str(ordered[0]) if ordered else ""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
