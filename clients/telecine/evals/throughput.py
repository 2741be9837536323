"""How fast a run went, and where its time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from telecine.evals.store import Attempt, Record
from telecine.types import Receipt


@dataclass(frozen=True)
class ReplicaLoad:
    """What one replica did."""

    questions: int  # Counts every answer.
    groups: int  # Videos or images.
    encoded: int  # Those of them that missed its cache.
    prompt_tokens: int


@dataclass(frozen=True)
class Throughput:
    """A run's speed, as summary.json gives it."""

    questions: int
    answers: int  # More than the questions, if each is asked in several rotations.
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
    replicas: dict[str, ReplicaLoad]  # Empty where there was one.


def measure(
    history: Sequence[Record],
    attempts: Mapping[int, Attempt] | None = None,
    repeat_ids: Container[str] = (),
) -> Throughput:
    """Rates are of answered questions, over the time of every attempt.

    The records in `repeat_ids` ask a question again, so they add tokens and time but no question.
    """
    spans = defaultdict[int, float](float)  # The seconds of each attempt.
    for number, attempt in (attempts or {}).items():
        spans[number] = attempt.seconds
    for record in history:
        spans[record.sitting] = max(spans[record.sitting], record.elapsed_seconds)
    seconds = sum(spans.values())

    def rate(amount: float) -> float:
        return amount / seconds if seconds else 0.0

    asked = (record for record in history if not record.is_copy)
    answered = [(record, record.answer.receipt) for record in asked if record.answer]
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
    questions = sum(record.id not in repeat_ids for record, _ in answered)
    return Throughput(
        questions=questions,
        answers=len(answered),
        seconds=seconds,
        questions_per_second=rate(questions),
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
        replicas=_replica_loads(
            [(record, receipt) for record, receipt in answered if record.replica]
        ),
    )


def _replica_loads(answered: Sequence[tuple[Record, Receipt]]) -> dict[str, ReplicaLoad]:
    by_replica = defaultdict[str, list[tuple[str, Receipt]]](list)
    for record, receipt in answered:
        by_replica[record.replica].append((record.group, receipt))
    return {
        name: ReplicaLoad(
            questions=len(own),
            groups=len({group for group, _ in own}),
            encoded=len({g for g, r in own if any(m.visual_cache == "miss" for m in r.media)}),
            prompt_tokens=sum(receipt.prompt_tokens for _, receipt in own),
        )
        # Shorter names first, so that replica 10 follows replica 9.
        for name, own in sorted(by_replica.items(), key=lambda pair: (len(pair[0]), pair[0]))
    }


def _cache_state(encoded: Sequence[bool]) -> str:
    if not encoded:
        return "not known"
    if all(encoded):
        return "cold"
    return "partly warm" if any(encoded) else "warm"
