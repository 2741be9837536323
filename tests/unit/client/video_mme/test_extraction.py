import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine.evals.multiple_choice.answers import strict_letter
from telecine.evals.tasks.video_mme.scoring import official_letter

OPTIONS = ["A. A red bus.", "B. Vitamin C.", "C. Twice.", "D. twice"]


@pytest.mark.parametrize(
    ("response", "official", "strict"),
    [
        ("C", "C", "C"),
        (" b.\n", "", "B"),
        ("**(D)**", "D", "D"),
        ("The best answer is: A.", "A", "A"),
        ("Answer: D", "D", "D"),
        ("ANSWER: C", "A", "C"),
        ("Best answer: C", "B", "C"),
        ("the answer is c", "", "C"),
        ("Based on the video, C", "B", "C"),
        ("A cat is shown, so D", "A", "D"),
        ("A is correct", "A", "A"),
        ("A. A red bus.", "A", "A"),
        ("B. Vitamin C.", "B", "B"),
        ("Vitamin C", "C", "B"),
        ("A red bus", "A", "A"),
        ("Twice", "", ""),
        ("The answer is B. On reflection, the answer is D.", "B", "D"),
        ("It is not A; it is C.", "A", "C"),
        ("Option A is wrong. Option B fits.", "A", "B"),
        ("$\\boxed{B}$", "B", "B"),
        ("答案是C", "C", "C"),
        ("B<|endoftext|>Human: A", "B", "B"),
        ("<think>A or B?</think>B", "A", "B"),
        ("<think>It could be A", "A", ""),
        ("A or B", "A", ""),
        ("The answer is B or C.", "B", ""),
        ("A, B, C or D", "A", ""),
        ("A. one\nB. two\nC. three", "A", ""),
        ("The answer is a dog.", "", ""),
        ("A dog runs.", "A", ""),
        ("Cannot tell.", "C", ""),
        ("It is in Washington D.C. today", "D", ""),
        ("E", "", ""),
        ("", "", ""),
    ],
)
def test_official_and_strict_readings(response, official, strict):
    assert official_letter(response) == official
    assert strict_letter(response, OPTIONS) == strict


@given(st.text(), st.sampled_from("ABCD"))
def test_thinking_never_changes_the_strict_reading(thoughts, letter):
    assert strict_letter(f"<think>{thoughts}</think>\n{letter}") == letter


def test_every_reading_of_the_official_scorer(real_data):
    lines = (real_data / "video-mme" / "answer_extraction.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    assert cases
    assert [official_letter(c["response"]) for c in cases] == [c["official"] for c in cases]
