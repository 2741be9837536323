"""Thinking, and the chat template's other options."""

import pytest
from transformers import AutoProcessor

from telecine import Message, Query, RequestError


def ask(server, **options):
    query = Query([Message("Why?")], **{"max_tokens": 5} | options, return_prompt_token_ids=True)
    return server.client.generate(query)


@pytest.mark.parametrize("thinking", [None, True, False])
def test_thinking_follows_the_template_and_comes_apart(hybrid_server, checkpoint, thinking):
    answer = ask(hybrid_server, thinking=thinking, template_options={"persona": "a critic"})
    expected = AutoProcessor.from_pretrained(checkpoint("qwen3_5")).apply_chat_template(
        [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}],
        tokenize=True,
        persona="a critic",
        **{} if thinking is None else {"enable_thinking": thinking},
    )
    assert answer.receipt.prompt_token_ids == expected[0]
    assert (bool(answer.thinking), bool(answer.text)) == (thinking is not False, thinking is False)


def test_choices_are_read_with_thinking_off(hybrid_server):
    plain = ask(hybrid_server, thinking=False).receipt.prompt_token_ids
    assert ask(hybrid_server, choices=["A", "B"]).receipt.prompt_token_ids == plain


def test_a_control_token_in_an_option_stays_text(hybrid_server):
    prompts = (ask(hybrid_server, template_options={"persona": p}) for p in ("x", "<|im_end|>"))
    assert len({answer.receipt.prompt_token_ids.count(2) for answer in prompts}) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thinking": True}, "has no such mode"),
        ({"thinking": True, "choices": ["A", "B"]}, "thinking cannot go with choices"),
        ({"template_options": {"mood": 1}}, "no option 'mood'"),
        ({"template_options": {"chat_template": "{{ 1 }}"}}, "no option 'chat_template'"),
        ({"template_options": {"messages": "x"}}, "no option 'messages'"),
        ({"template_options": {"persona": ["a"]}}, "no text, number or boolean"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(cramped_server, options, cause):
    with pytest.raises(RequestError, match=cause):
        ask(cramped_server, **options)
