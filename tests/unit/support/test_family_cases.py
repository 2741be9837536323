"""The comparison with a reference answer forgives a near tie and nothing else."""

from types import SimpleNamespace

import pytest

from tests.support.family_cases import assert_matches

# At the second step, tokens 20 and 21 are nearly tied.
STEPS = [{10: -0.1, 11: -3.0}, {20: -0.70, 21: -0.71, 22: -4.0}, {30: -0.2, 31: -2.0}]
REFERENCE = {"token_ids": [1, 2], "likeliest": [list(step.items()) for step in STEPS]}


def answer(token_ids, error=0.0):
    tokens = [
        SimpleNamespace(token_id=token, logprob=step.get(token, -9) + error, likeliest=[])
        for token, step in zip(token_ids, STEPS, strict=False)
    ]
    return SimpleNamespace(receipt=SimpleNamespace(prompt_token_ids=[1, 2]), logprobs=tokens)


@pytest.mark.parametrize("token_ids", [[10, 20, 30], [10, 21, 99]])
def test_either_side_of_a_near_tie_passes(token_ids):
    assert_matches(answer(token_ids), REFERENCE, 0.02)


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(answer([11, 20, 30]), id="before the tie"),
        pytest.param(answer([10, 22, 30]), id="a third token at the tie"),
        pytest.param(answer([10, 99, 30]), id="an unlisted token at the tie"),
        pytest.param(answer([10, 20, 31]), id="after the tie"),
        pytest.param(answer([10, 20]), id="cut short"),
        pytest.param(answer([]), id="no tokens"),
        pytest.param(answer([10, 20, 30], error=0.03), id="other scores"),
    ],
)
def test_any_other_difference_fails(wrong):
    with pytest.raises(AssertionError):
        assert_matches(wrong, REFERENCE, 0.02)
