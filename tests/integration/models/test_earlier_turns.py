"""A template can drop an earlier turn's thinking. All else that is typed stays text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from telecine_server.inputs.tokenizer import GuardedTokenizer
from tests.support.plans import adapter_of, builder_of, prompt_of
from tests.support.published import PUBLISHED

TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>"]
THOUGHT = "<think>\nSome thought.\n</think>\n\nAn answer."
KEEP_REPLIES_WHOLE = "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "qwen3_8"


def conversations(*fragments):
    text = st.lists(st.sampled_from([*fragments, "\n", " ", "é", "a < b"]), max_size=5).map("".join)
    turn = st.tuples(st.sampled_from(["user", "assistant"]), st.lists(text, min_size=1, max_size=2))
    return st.lists(turn, max_size=4).map(lambda turns: [("user", ["Why?"]), *turns])


def ours(model, turns, **variables):
    thinking = variables.pop("enable_thinking", None)
    return prompt_of(model, turns, thinking=thinking, template_options=variables).token_ids


def processors(model, turns, **variables):
    messages = [
        {"role": role, "content": [{"type": "text", "text": text} for text in texts]}
        for role, texts in turns
    ]
    return model.template.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, **variables
    )[0]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl_thinking"])
def test_earlier_thinking_is_dropped(either, name):
    model = adapter_of(either(name))
    turns = [("user", ["Why?"]), ("assistant", [THOUGHT]), ("user", ["And then?"])]
    text = model.template.tokenizer.decode(ours(model, turns))
    assert "An answer." in text
    assert "Some thought" not in text


@pytest.mark.parametrize(
    ("source", "name"), [("checkpoint", "qwen3_5"), *(("published", name) for name in PUBLISHED)]
)
def test_token_ids_are_the_processors(request, source, name):
    model = adapter_of(request.getfixturevalue(source)(name))
    switches = {"enable_thinking", "preserve_thinking"} & builder_of(model).variables
    variables = st.fixed_dictionaries({}, optional=dict.fromkeys(sorted(switches), st.booleans()))

    @settings(max_examples=40)
    @given(conversations("<b>", "think", "[x]", "  "), st.booleans(), st.booleans(), variables)
    def compare(turns, has_system, has_thoughts, variables):
        if has_thoughts and name not in KEEP_REPLIES_WHOLE and source == "published":
            turns = [(role, [THOUGHT] * (role == "assistant") + texts) for role, texts in turns]
        if has_system:
            turns = [("system", ["Be brief."]), *turns]
        assert ours(model, turns, **variables) == processors(model, turns, **variables)

    compare()


@pytest.mark.parametrize(
    ("source", "name"), [("checkpoint", "qwen3_5"), *(("published", name) for name in PUBLISHED)]
)
def test_every_added_token_stays_text_in_every_role(request, source, name):
    model = adapter_of(request.getfixturevalue(source)(name))
    tokenizer = model.template.tokenizer
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}

    def conversation(text):
        return [(role, [text]) for role in ("system", "user", "assistant", "user", "assistant")]

    controls = [token for token in ours(model, conversation("Hello")) if token in added]
    wrapped = "<tool_response>a</tool_response>", "a <think>b</think> c", "a</think>b"
    for text in *added.values(), *wrapped:
        token_ids = ours(model, conversation(text))
        assert [token for token in token_ids if token in added] == controls, text
        assert tokenizer.decode([t for t in token_ids if t not in added]).count(text) == 5
        assert not added.keys() & builder_of(model).encode(text)  # As a choice.


@pytest.mark.parametrize("name", KEEP_REPLIES_WHOLE)
def test_thinking_that_the_template_does_not_read_stays_text(published, name):
    model = adapter_of(published(name))
    added = model.template.tokenizer.added_tokens_decoder

    def controls(reply):
        turns = [("user", ["Why?"]), ("assistant", [reply]), ("user", ["And then?"])]
        return [token for token in ours(model, turns) if token in added]

    assert controls(THOUGHT) == controls("Hello")


def test_added_vocabulary_keeps_its_tokens(checkpoint):
    original = Tokenizer.from_file(str(checkpoint("qwen3_5") / "tokenizer.json"))
    vocabulary, markup = ["\n\n\n", "zebra", "...", "<table>"], ["[INST]", "<unused7>", "/nothink"]
    original.add_tokens(vocabulary + markup)
    guarded = GuardedTokenizer(original, [], "")
    for text in vocabulary + markup:
        assert guarded.encode_prompt(text) == [original.token_to_id(text)]
        typed = guarded.encode_prompt(guarded.escape(text))
        assert (len(typed) == 1, guarded.tokenizer.decode(typed)) == (text in vocabulary, text)


@pytest.fixture(scope="module")
def special_tags(checkpoint):
    """A model whose tokenizer marks the thinking tags as control tokens."""
    model = adapter_of.__wrapped__(checkpoint("qwen3_5"))
    tags = [AddedToken(tag, special=True, normalized=False) for tag in TAGS[:2]]
    model.template.tokenizer.backend_tokenizer.add_special_tokens(tags)
    return model


def test_earlier_thinking_is_dropped_where_its_tags_are_control_tokens(special_tags):
    turns = [("user", ["Why?"]), ("assistant", [THOUGHT]), ("user", ["And then?"])]
    assert ours(special_tags, turns) == processors(special_tags, turns)


@given(conversations(*TAGS, "<", "<|im_", "end|>", "|im_end|>", "<|im_end|>", "</", "think>"))
def test_typed_text_never_becomes_a_control_token(special_tags, turns):
    added = special_tags.template.tokenizer.backend_tokenizer.get_added_tokens_decoder()
    assert all(token.special for token in added.values())

    def controls(turns):
        return [token for token in ours(special_tags, turns) if token in added]

    assert controls(turns) == controls([(role, ["Hello"]) for role, _ in turns])
