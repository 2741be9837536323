from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine.evals.scoring import Metric, Outcome, counts, counts_by, estimate, paired_difference

STRICT, OFFICIAL = Metric("strict"), Metric("official", skips_unanswered=True)
MACRO = Metric("strict", macro_over="task")

# Each question's task, and whether it was right. None is unanswered.
marks = st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.booleans()), min_size=1)


def outcomes_of(marks):
    outcomes = []
    for number, (task, mark) in enumerate(marks):
        scores = {"strict": float(bool(mark))}
        if mark is not None:
            scores["official"] = float(mark)
        status = {True: "correct", False: "wrong", None: "unreadable"}[mark]
        name = str(number)
        outcomes.append(Outcome(name, name, name, {"task": task}, "?", "A", "", status, scores))
    return outcomes


@given(marks)
def test_counts_and_estimates_agree(marks):
    outcomes = outcomes_of(marks)
    tally = counts(outcomes, OFFICIAL)
    assert tally == counts(outcomes, STRICT)
    assert estimate(outcomes, STRICT).value == tally["correct"] / tally["total"]
    if tally["answered"]:
        assert estimate(outcomes, OFFICIAL).value == tally["correct"] / tally["answered"]
    else:
        assert estimate(outcomes, OFFICIAL) is None
    parts = counts_by(outcomes, OFFICIAL, "task").values()
    assert {key: sum(part[key] for part in parts) for key in tally} == tally


@given(marks)
def test_a_macro_average_weighs_each_task_the_same(marks):
    outcomes = outcomes_of(marks)
    tasks = counts_by(outcomes, STRICT, "task").values()
    expected = fmean(task["correct"] / task["total"] for task in tasks)
    assert estimate(outcomes, MACRO).value == pytest.approx(expected)
    wrong = outcomes_of((task, False) for task, _ in marks)
    assert paired_difference(wrong, outcomes, MACRO).value == pytest.approx(expected)


def test_a_macro_averages_interval_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        marks = [("a", mark) for mark in (random.random(100) < 0.9).tolist()]
        marks += [("b", mark) for mark in (random.random(30) < 0.5).tolist()]
        found = estimate(outcomes_of(marks), MACRO)
        covered += found.low <= 0.7 <= found.high
    assert 365 <= covered <= 392
