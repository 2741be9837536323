from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from telecine.evals.multiple_choice.answers import strict_letter
from telecine.evals.multiple_choice.options import Selection
from telecine.evals.multiple_choice.questions import DURATIONS, LETTERS, Question, lettered


@given(st.lists(st.sampled_from(["x", "y", "A. z", "B"]), min_size=2, max_size=8), st.data())
def test_rotations_put_the_right_option_at_every_letter(texts, data):
    right = data.draw(st.integers(0, len(texts) - 1))
    question = Question("q", "v", "?", lettered(texts), LETTERS[right])
    asked = [question.rotated(turns) for turns in range(len(texts))]
    assert sorted(each.answer for each in asked) == list(LETTERS[: len(texts)])
    for each in asked:
        assert each.options[LETTERS.index(each.answer)] == f"{each.answer}. {texts[right]}"
        assert sorted(each.option_texts) == sorted(texts)


@given(st.integers(1, 30), st.integers(), st.sampled_from([DURATIONS[:3], ("15", "60", "600")]))
def test_a_sample_is_even_across_durations_and_grows_by_adding(size, seed, durations):
    questions = [
        Question("q", str(n), "?", lettered("ab"), "A", {"duration": durations[n % 3]})
        for n in range(30)
    ]
    drawn = Selection(sample=size).apply(questions, seed)
    counts = Counter(question.labels["duration"] for question in drawn)
    assert sorted(counts[name] for name in durations) == [(size + n) // 3 for n in range(3)]
    larger = Selection(sample=size + 1).apply(questions[::-1], seed)
    assert all(question in larger for question in drawn)
    assert Selection(sample=9).apply(questions, 1) != Selection(sample=9).apply(questions, 2)


def test_letters_after_d_count_only_where_there_are_such_options():
    assert strict_letter("The answer is E.", lettered("vwxyz")) == "E"
    assert strict_letter("The answer is E.", lettered("wxyz")) == ""
