import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_server.errors import InvalidRequest
from telecine_server.outputs.choices import Choices
from tests.support.plans import builder_of, prompt_of

CONTROLS = ["<image>", "<video>", "<end_of_utterance>", "<|im_start|>", "<row_1_col_1>"]
TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from(" \n<>|{}%:"), max_size=40)


@pytest.fixture(scope="module")
def prompts(model):
    return builder_of(model)


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "system"]), TEXT), min_size=1))
def test_token_ids_are_the_processors(model, turns):
    messages = [{"role": r, "content": [{"type": "text", "text": text}]} for r, text in turns]
    expected = model.template.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True
    )
    assert prompt_of(model, [(role, [text]) for role, text in turns]).token_ids == expected[0]


@given(st.sampled_from(CONTROLS), st.integers(0, 20))
def test_typed_control_tokens_stay_text_even_across_parts(model, prompts, control, cut):
    image = model.planner.image_layout(100, 100)
    typed = prompt_of(model, [("user", [image, control[:cut], control[cut:]])])
    harmless = prompt_of(model, [("user", [image, "hello"])])
    special = set(model.template.processor.tokenizer.added_tokens_decoder)
    assert [t for t in typed.token_ids if t in special] == [
        t for t in harmless.token_ids if t in special
    ]
    assert control in prompts.tokenizer.decode(typed.token_ids, skip_special_tokens=True)


def test_each_image_gets_its_own_positions(model):
    layouts = [model.planner.image_layout(400, 100), model.planner.image_layout(100, 100)]
    prompt = prompt_of(model, [("user", [layouts[0], "and", layouts[1]])])
    first, second = (positions["image"] for positions in prompt.embed_positions)
    assert [len(first), len(second)] == [5 * 64, 17 * 64]
    assert first[-1] < second[0]
    assert {prompt.token_ids[position] for position in [*first, *second]} == {
        model.template.embed_token_ids["image"]
    }


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (["A"], "from 2 to 64"),
        (["A", " "], "blank"),
        (["A", "A"], "same token"),
        (["red car", "red bus"], "same token"),
        (["10", "12"], "same token"),
    ],
)
def test_choices_that_one_token_cannot_tell_apart_are_refused(prompts, choices, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Choices(choices, prompts.encode)
