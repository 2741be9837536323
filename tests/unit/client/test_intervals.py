from itertools import product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from telecine.evals.report.cells import format_ci
from telecine.evals.stats import Difference, mean, paired, proportion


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


marks = st.lists(st.sampled_from([-1, 0, 1, 1]), min_size=1, max_size=12)
fractions = st.lists(st.integers(-50, 100).map(lambda n: n / 100), min_size=1, max_size=4)


@given(st.lists(marks, min_size=1, max_size=20) | st.lists(fractions, min_size=1, max_size=20))
@example([[1, 0, 0]] * 3 + [[1, 1, 0]])  # Student's interval excludes 0, and p is 0.125.
@example([[1]] * 7 + [[1] * 12] + [[0]] * 60)  # It includes 0, and p is 0.008.
@example([[1] * 12, [0]])
def test_the_interval_excludes_zero_exactly_when_the_test_rejects(videos):
    for sign in 1, -1:
        found = paired((str(n), sign * x) for n, video in enumerate(videos) for x in video)
        if found.low is not None:
            assert -1 <= found.low <= found.value <= found.high <= 1
            assert (found.low > 0 or found.high < 0) == (found.p_value < 0.05)


def test_a_p_value_is_not_rounded_past_the_interval():
    assert format_ci(Difference(0.1, 0.001, 0.2, 50, 0.0498)) == "+0.1 to +20.0, p=0.049"


def test_the_interval_of_a_difference_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(500):
        changes = random.choice([-1, 0, 1], (30, 3), p=[0.05, 0.82, 0.13]).tolist()
        found = paired((str(v), change) for v, row in enumerate(changes) for change in row)
        covered += found.low <= 0.08 <= found.high
    assert 460 <= covered <= 490


def test_scores_that_are_not_marks_get_students():
    scores = [0.1, 0.5, 0.35, 0.2, -0.05]
    expected, estimate = stats.ttest_1samp(scores, 0), mean(alone(scores))
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval())
    assert paired(alone(scores)).p_value == pytest.approx(expected.pvalue)
