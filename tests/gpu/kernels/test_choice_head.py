import pytest
import torch

from telecine_kernels.choice_head import MAX_TOKENS, choice_head, choice_head_reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def inputs(counts, size, dtype, vocabulary=1000):
    """Rows use the request slots in reverse, as a batch need not follow their order."""
    torch.manual_seed(size)
    allowed = torch.stack([torch.randperm(vocabulary)[:MAX_TOKENS] for _ in counts])
    tables = torch.arange(len(counts)).flip(0), allowed, torch.tensor(counts)
    return (
        torch.randn(len(counts), size).to(DEVICE, dtype),
        (torch.randn(vocabulary, size) * 3 / size**0.5).to(DEVICE, dtype),
        *(table.to(DEVICE, torch.int32) for table in tables),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 100, 576, 4096])
def test_matches_the_reference(size, dtype):
    arguments = inputs([1, 2, 8, 77, MAX_TOKENS], size, dtype)
    ours, theirs = choice_head(*arguments), choice_head_reference(*arguments)
    assert torch.equal(ours.token_ids, theirs.token_ids)
    # Summing in another order can round a rare logit the other way.
    assert torch.isclose(ours.logprobs, theirs.logprobs, atol=1e-3).float().mean() > 0.99
    torch.testing.assert_close(ours.logprobs.exp(), theirs.logprobs.exp(), rtol=0, atol=0.01)


def test_equals_the_full_head_scaled_to_the_allowed_tokens():
    hidden, head, slots, allowed, counts = inputs([4, 9], 64, torch.float32)
    scores = choice_head(hidden, head, slots, allowed, counts)
    for row, slot in enumerate(slots):
        ids = allowed[slot, : counts[slot]]
        full = (head @ hidden[row]).softmax(-1)[ids]
        torch.testing.assert_close(scores.logprobs[row, 1 : 1 + len(ids)].exp(), full / full.sum())
        assert scores.token_ids[row, 0] == ids[full.argmax()]
        assert scores.logprobs[row, 1 + len(ids) :].isneginf().all()


@pytest.mark.parametrize("width", [9, 2 * MAX_TOKENS])
@pytest.mark.parametrize("padding", [0, 3])
def test_the_table_may_have_any_width_and_stride(width, padding):
    """vLLM's table is 128 wide in 0.32, and 256 in 0.36."""
    hidden, head, slots, allowed, counts = inputs([4, 9, 1], 64, torch.float32)
    table = allowed.new_zeros(len(allowed), width + padding)[:, :width]
    table[:, :9] = allowed[:, :9]
    for function in choice_head, choice_head_reference:
        expected = function(hidden, head, slots, allowed, counts)
        torch.testing.assert_close(function(hidden, head, slots, table, counts), expected)


def test_reads_no_other_row_of_the_head():
    hidden, head, slots, allowed, counts = inputs([4], 64, torch.float32)
    expected = choice_head(hidden, head, slots, allowed, counts)
    poisoned = torch.full_like(head, torch.nan)
    poisoned[allowed[0, :4]] = head[allowed[0, :4]]
    scores = choice_head(hidden, poisoned, slots, allowed, counts)
    assert torch.equal(scores.logprobs, expected.logprobs)


def test_a_tie_goes_to_the_lowest_id():
    hidden, head, slots, allowed, counts = inputs([6], 64, torch.bfloat16)
    head[:] = head[0].clone()
    scores = choice_head(hidden, head, slots, allowed, counts)
    assert scores.token_ids[0, 0] == allowed[0, :6].min()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_still_gives_an_allowed_token(dtype):
    hidden, head, slots, allowed, counts = inputs([6], 64, dtype)
    hidden[0, 3] = torch.nan
    scores = choice_head(hidden, head, slots, allowed, counts)
    assert scores.token_ids[0, 0] in allowed[0, :6]
    assert scores.logprobs[0, :7].isnan().all()
