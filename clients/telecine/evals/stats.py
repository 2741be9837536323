"""95% intervals and paired tests that allow for the questions on one video being alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

Clustered = Iterable[tuple[str, float]]  # Each question's video or image, and its score.
Range = tuple[float, float]  # Of the values that a mean can take.
UNBOUNDED = -math.inf, math.inf

SIGNIFICANCE = 0.05
_QUANTILE = 1 - SIGNIFICANCE / 2
_Z = NormalDist().inv_cdf(_QUANTILE)


@dataclass(frozen=True)
class Estimate:
    """A mean over `count` questions, with its 95% interval."""

    value: float
    low: float | None  # None if the scores show no variance, as with a single video.
    high: float | None
    count: int


@dataclass(frozen=True)
class Difference(Estimate):
    """The mean change between two runs or conditions, with its paired test."""

    p_value: float | None


def _clusters(scores: Clustered) -> list[list[float]]:
    clusters = defaultdict(list)
    for cluster, score in scores:
        clusters[cluster].append(score)
    return list(clusters.values())


def _moments(clusters: Sequence[Sequence[float]]) -> tuple[int, float, float]:
    """The count, the mean, and the mean's cluster-robust variance."""
    count = sum(map(len, clusters))
    mean = sum(map(sum, clusters)) / count
    spread = sum((sum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters)
    return count, mean, spread / count**2 * len(clusters) / max(len(clusters) - 1, 1)


def proportion(scores: Clustered) -> Estimate | None:
    """Wilson's interval, at the number of independent questions that would be as precise."""
    if not (clusters := _clusters(scores)):
        return None
    count, share, variance = _moments(clusters)
    if len(clusters) == 1 or share in (0, 1):
        size: float = len(clusters)  # With no evidence, count a video's questions as one.
    else:
        size = min(share * (1 - share) / variance, count) if variance else count
    middle = share + _Z**2 / (2 * size)
    margin = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    low, high = ((middle + side * margin) / (1 + _Z**2 / size) for side in (-1, 1))
    return Estimate(share, min(max(low, 0), share), max(min(high, 1), share), count)


def mean(scores: Clustered, bounds: Range = UNBOUNDED) -> Estimate | None:
    """Student's interval, with a degree of freedom for each cluster but one."""
    from scipy.special import stdtrit

    if not (clusters := _clusters(scores)):
        return None
    count, value, variance = _moments(clusters)
    if variance < 1e-18:
        return Estimate(value, None, None, count)
    margin = float(stdtrit(len(clusters) - 1, _QUANTILE)) * math.sqrt(variance)
    return Estimate(value, max(value - margin, bounds[0]), min(value + margin, bounds[1]), count)


def paired(changes: Clustered, bounds: Range = (-1, 1)) -> Difference | None:
    """The mean change, and the two-sided test of there being none.

    The interval excludes 0 exactly when the test's p-value is below 0.05.
    """
    from scipy.special import stdtr

    changes = list(changes)
    if not (estimate := mean(changes, bounds)):
        return None
    clusters, p_value = _clusters(changes), None
    if all(change == int(change) for _, change in changes):
        p_value = _sign_flip_test([int(sum(cluster)) for cluster in clusters])
    elif estimate.low is not None:
        _, value, variance = _moments(clusters)
        p_value = float(2 * stdtr(len(clusters) - 1, -abs(value) / math.sqrt(variance)))
    if p_value is not None:
        estimate = _agreeing(estimate, p_value, bounds)
    return Difference(**vars(estimate), p_value=p_value)


def _agreeing(estimate: Estimate, p_value: float, bounds: Range) -> Estimate:
    """Where an interval contradicts the test, its end nearer 0 becomes the test-based one.

    Student's interval is only approximate, and with few changed videos it is too narrow. The
    test-based end takes the standard error at which a normal test would give the same p-value.
    """
    from scipy.special import ndtri

    value, low, high = estimate.value, estimate.low, estimate.high
    if low is None or high is None or (low <= 0 <= high) == (p_value >= SIGNIFICANCE):
        return estimate
    z = -float(ndtri(p_value / 2))
    margin = abs(value) * _Z / z if z > 0 else math.inf
    if value > 0:
        return replace(estimate, low=max(value - margin, bounds[0]))
    return replace(estimate, high=min(value + margin, bounds[1]))


def _sign_flip_test(totals: Sequence[int]) -> float:
    """The exact p-value, over every way to swap the runs' answers video by video.

    With one question for each video, this is McNemar's exact test.
    """
    import numpy as np

    probabilities = np.ones(1)  # Of each sum of the totals that are given a plus sign.
    for size in filter(None, map(abs, totals)):
        probabilities = (np.pad(probabilities, (0, size)) + np.pad(probabilities, (size, 0))) / 2
    sums = 2 * np.arange(len(probabilities)) - (len(probabilities) - 1)
    return min(float(probabilities[np.abs(sums) >= abs(sum(totals))].sum()), 1.0)
