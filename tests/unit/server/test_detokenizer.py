import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from telecine_server.outputs.detokenizer import IncrementalDetokenizer
from tests.support.tiny_model import REAL_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def write(tokenizer, generated, stops=(), prompt="Assistant:"):
    text, shown = IncrementalDetokenizer(tokenizer, tokenizer.encode(prompt).ids, stops), ""
    for token in tokenizer.encode(generated).ids:
        shown += text.add(token)
        if text.stopped:
            break
    return shown + text.pending, text.thinking


@given(
    st.text("ab é🎬", max_size=20), st.lists(st.text("ab é🎬", min_size=1, max_size=3), max_size=3)
)
def test_the_answer_ends_before_the_first_stop_to_appear(tokenizer, generated, stops):
    expected = whole = generated.lstrip()
    for end in range(len(whole) + 1):
        if ended := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ended))]
            break
    assert write(tokenizer, generated, stops)[0] == expected


@pytest.mark.parametrize(
    ("prompt", "generated", "text", "thinking"),
    [
        ("<think>\n", "Red. Or blue.\n</think>\n\nBlue. Yes", "Blue", "Red. Or blue."),
        ("Assistant:", "\n<think>\nHm.</think> Blue", "Blue", "Hm."),
        ("<think>\n", "Red. Or", "", "Red. Or"),
        ("<think>\n\n</think>\n\n", "Blue", "Blue", ""),
        ("Assistant:", "Write <think> first", "Write <think> first", ""),
    ],
)
def test_thinking_is_kept_apart_and_has_no_stops(tokenizer, prompt, generated, text, thinking):
    assert write(tokenizer, generated, ["."], prompt) == (text, thinking)
