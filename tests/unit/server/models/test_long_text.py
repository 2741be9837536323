"""The work of refusing text follows from the context's size, and not from the text's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from telecine_server.core import Message, Request
from telecine_server.errors import InvalidRequest
from telecine_server.inputs.planner import RequestPlanner
from telecine_server.inputs.tokenizer import GuardedTokenizer
from telecine_server.outputs.choices import Choices
from tests.support.plans import builder_of

CONTEXT = 4096
WORDS = "a b " * 2**19


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, encode_all = [], GuardedTokenizer._encode_all

    def counting(self, texts):
        lengths.extend(map(len, texts))
        return encode_all(self, texts)

    monkeypatch.setattr(GuardedTokenizer, "_encode_all", counting)
    return lengths


@pytest.mark.parametrize(
    ("padding", "count"), [(" ", 0), (" ", 8 * CONTEXT), (" ", 2**21), ("-", 2**21)]
)
async def test_most_of_a_long_text_is_never_tokenised(model, tokenised, padding, count):
    planner = RequestPlanner(model, None, None, builder_of(model), CONTEXT)
    with pytest.raises(InvalidRequest, match="too long: it has over"):
        async with planner.plan(Request([Message("user", [padding * count + WORDS])]), 1):
            pass
    assert sum(tokenised) < len(WORDS) / 4


def test_only_the_start_of_a_choice_is_tokenised(model, tokenised):
    encode = builder_of(model).encode
    assert Choices([WORDS, "c"], encode).first_tokens == Choices(["a", "c"], encode).first_tokens
    assert sum(tokenised) < 4096


@settings(max_examples=10)
@given(st.lists(st.sampled_from([" ", "\n", "word", "é", "<end_of_utterance>"]), min_size=1))
def test_text_that_fits_is_not_refused(model, fragments):
    guarded, unit = builder_of(model)._guarded, "".join(fragments)
    text = unit * (140_000 // len(unit))
    guarded.check_length(text, limit=len(guarded.encode_prompt(text)))
