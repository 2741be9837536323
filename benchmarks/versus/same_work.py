"""Checks that two systems did the same work, and that a run was as cold as it should be."""

from collections.abc import Sequence

from benchmarks.versus.work import Outcome, Reply

_ASPECTS = {
    "prompt_tokens": "prompt tokens",
    "output_tokens": "output tokens",
    "frame_indices": "frames",
    "text": "answers",
}


def differences(
    ours: Sequence[Reply], theirs: Sequence[Reply], has_real_weights: bool
) -> list[str]:
    """With random weights, rounding alone decides the answers, so they are not compared."""
    if len(ours) != len(theirs):
        return [f"{len(theirs)} replies against {len(ours)}"]
    found = []
    for field, words in _ASPECTS.items():
        if field == "text" and not has_real_weights:
            continue
        pairs = zip(_values(ours, field), _values(theirs, field), strict=True)
        if unlike := [pair for pair in pairs if None not in pair and pair[0] != pair[1]]:
            mine, other = unlike[0]
            share = f"{len(unlike)} of {len(ours)} replies"
            found.append(f"{words} differ in {share}, first {other!r} against {mine!r}")
    return found


def cache_faults(outcome: Outcome, expected: str) -> list[str]:
    return [
        f"a file's visual tokens came from {place}, and should have come from {expected}"
        for place in sorted(outcome.found_in - {expected})
    ]


def _values(replies: Sequence[Reply], field: str) -> list[object]:
    values = (getattr(reply, field) for reply in replies)
    return [value.strip() if isinstance(value, str) else value for value in values]
