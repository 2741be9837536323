"""Queries as OpenAI's requests, and its replies as answers."""

import pytest

from telecine import Query
from telecine.evals.backends import chat

NEUTRAL = {"top_p": 1, "min_p": 0, "presence_penalty": 0, "repetition_penalty": 1}


def sent(is_vllm_like, **options):
    fields = chat.encode_options(Query([], **options), "max_tokens", is_vllm_like)
    return {name: value for name, value in fields.items() if value is not None}


def decode(reply, choices=()):
    return chat.decode_completion(reply, choices, [], {})


def test_a_hosted_api_gets_only_the_options_that_were_changed():
    assert sent(False, max_tokens=5) == {"max_tokens": 5, "temperature": 0}
    changed = dict.fromkeys([*NEUTRAL, "temperature"], 0.5) | {"top_k": 3, "seed": 7, "stop": ["."]}
    assert sent(False, **changed) == changed


def test_vllm_gets_every_sampling_option():
    assert sent(True) == NEUTRAL | {
        "temperature": 0,
        "top_k": -1,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_a_reply_needs_only_a_choice():
    answer, model = decode({"choices": [{}]})
    assert (answer.text, answer.finish_reason, model) == ("", "stop", "")
    assert answer.receipt.prompt_tokens == 0


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_and_token_counts_are_read(field):
    choice = {"message": {"content": "A", field: "Hmm"}, "finish_reason": "length"}
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    answer, model = decode({"model": "m", "choices": [choice], "usage": usage})
    assert (answer.text, answer.thinking, answer.finish_reason) == ("A", "Hmm", "length")
    receipt = answer.receipt
    counts = receipt.prompt_tokens, receipt.cached_prompt_tokens, receipt.generated_tokens
    assert (model, counts) == ("m", (9, 4, 2))


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "<html>",
        {},
        {"choices": []},
        {"choices": "A"},
        {"choices": [{"message": "A"}]},
        {"choices": [{"message": {"content": ["A"]}}]},
        {"choices": [{}], "usage": {"prompt_tokens": "many"}},
        {"choices": [{}], "model": 4},
    ],
)
def test_what_is_no_chat_completion_is_refused(reply):
    with pytest.raises(ValueError):
        decode(reply)
