"""How fast a run went, and where its time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from telecine.evals.run_folder import Record, Sitting


@dataclass(frozen=True)
class Throughput:
    questions: int
    seconds: float
    questions_per_second: float
    video_hours_per_second: float
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    latency_seconds: dict[str, float]
    visual_cache: dict[str, int]
    prompt_tokens: int
    cached_prompt_tokens: int
    stage_seconds: dict[str, float]
    cache_state: str  # "cold", "warm" or "partly warm", or "not known" where nothing says.


def measure(history: Sequence[Record], timed: Mapping[int, Sitting] | None = None) -> Throughput:
    """Rates are of answered questions, over the time of every sitting."""
    sittings = defaultdict[int, float](float, {n: s.seconds for n, s in (timed or {}).items()})
    for record in history:
        sittings[record.sitting] = max(sittings[record.sitting], record.elapsed_seconds)
    seconds = sum(sittings.values())

    def rate(amount: float) -> float:
        return amount / seconds if seconds else 0.0

    answered = [(record, record.answer.receipt) for record in history if record.answer]
    durations: dict[tuple[str, str], float] = {}
    sources = Counter(dict.fromkeys(("miss", "device", "host", "disk"), 0))
    encoded = defaultdict[str, bool](bool)
    stages = defaultdict[str, float](float)
    for record, receipt in answered:
        for media in receipt.media:
            if media.visual_cache:
                sources[media.visual_cache] += 1
                encoded[media.media_id] |= media.visual_cache == "miss"
            if media.plan:
                durations[record.group, media.media_id] = media.plan.duration_seconds
        for stage, spent in receipt.stage_seconds.items():
            stages[stage] += spent
    latencies = sorted(record.latency_seconds for record, _ in answered)
    prompt_tokens = sum(receipt.prompt_tokens for _, receipt in answered)
    return Throughput(
        questions=len(answered),
        seconds=seconds,
        questions_per_second=rate(len(answered)),
        video_hours_per_second=rate(sum(durations.values()) / 3600),
        prompt_tokens_per_second=rate(prompt_tokens),
        generated_tokens_per_second=rate(sum(receipt.generated_tokens for _, receipt in answered)),
        latency_seconds={
            f"p{rank}": latencies[math.ceil(len(latencies) * rank / 100) - 1]
            for rank in (50, 90, 99)
            if latencies
        },
        visual_cache=dict(sources),
        prompt_tokens=prompt_tokens,
        cached_prompt_tokens=sum(receipt.cached_prompt_tokens for _, receipt in answered),
        stage_seconds=dict(sorted(stages.items(), key=lambda stage: -stage[1])),
        cache_state=_cache_state(list(encoded.values())),
    )


def _cache_state(encoded: Sequence[bool]) -> str:
    if not encoded:
        return "not known"
    return "cold" if all(encoded) else "partly warm" if any(encoded) else "warm"
