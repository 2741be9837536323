from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from telecine.evals.stats import mean, paired, proportion


def alone(scores):
    return [(str(number), score) for number, score in enumerate(scores)]


def test_independent_questions_get_wilsons_interval():
    estimate = proportion(alone([1] * 300 + [0] * 200))
    expected = stats.binomtest(300, 500).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_repeating_each_question_adds_no_certainty(marks):
    once, thrice = proportion(alone(marks)), proportion(alone(marks) * 3)
    assert (thrice.low, thrice.high) == pytest.approx((once.low, once.high))
    assert 0 <= once.low <= once.value <= once.high <= 1
    assert once.low < once.high


def test_the_interval_covers_the_truth_when_videos_differ():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        marks = random.random((40, 3)) < random.beta(0.7, 0.3, (40, 1))
        estimate = proportion(
            (str(v), mark) for v, row in enumerate(marks.tolist()) for mark in row
        )
        covered += estimate.low <= 0.7 <= estimate.high
    assert 930 <= covered <= 970


@given(st.integers(0, 40), st.integers(1, 40))
def test_with_one_question_a_video_the_test_is_mcnemars(gained, lost):
    found = paired(alone([1] * gained + [-1] * lost + [0] * 5))
    assert found.p_value == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)


@given(st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=3), min_size=1, max_size=7))
def test_the_test_swaps_whole_videos(videos):
    totals = [sum(video) for video in videos]
    swaps = [abs(np.dot(signs, totals)) for signs in product((1, -1), repeat=len(totals))]
    found = paired((str(n), change) for n, video in enumerate(videos) for change in video)
    assert found.p_value == pytest.approx(np.mean(np.array(swaps) >= abs(sum(totals))))


def test_scores_that_are_not_marks_get_students():
    scores = [0.1, 0.5, 0.35, 0.2, -0.05]
    expected, estimate = stats.ttest_1samp(scores, 0), mean(alone(scores))
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval())
    assert paired(alone(scores)).p_value == pytest.approx(expected.pvalue)
