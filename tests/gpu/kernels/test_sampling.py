import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from telecine_kernels.sampling import SamplingTensors, sample_head, sample_logits, sample_reference
from telecine_kernels.top_k_top_p_reference import apply_top_k_top_p

# The interpreter's NumPy warns of the infinities that the kernels compute on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = torch.float32, torch.float16, torch.bfloat16
GPU_TILE = 128


def setting(temperature=1.0, top_k=math.inf, top_p=1.0, min_p=0.0):
    return temperature, top_k, top_p, min_p


MIXED = [
    setting(0),
    setting(0, top_k=5),
    setting(),
    setting(0.3),
    setting(0.7, top_k=20, top_p=0.8),
    setting(top_k=1),
    setting(2, top_k=3),
    setting(2, top_k=400),
    setting(top_p=0.95),
    setting(top_p=1e-9),
    setting(1.5, min_p=0.05),
    setting(min_p=1),
    setting(2, top_k=50, top_p=0.9, min_p=0.01),
]


def sampling_for(row_settings, first_seed=0):
    """Rows use the request slots in reverse, as a batch need not follow their order."""
    count = len(row_settings)
    tables = (
        torch.arange(count).flip(0).int(),
        torch.arange(count) * 7,
        torch.tensor(row_settings[::-1], dtype=torch.float32),
        (torch.arange(count) + first_seed) * 0x1_2345_6789,
    )
    return SamplingTensors(*(table.to(DEVICE) for table in tables))


def exact_inputs(rows, vocabulary, size, dtype):
    """Small multiples of a quarter add up alike in any order, and tie often."""
    torch.manual_seed(vocabulary)
    hidden = torch.randint(-4, 5, (rows, size)) / 4
    head = torch.randint(-4, 5, (vocabulary, size)) / 2 ** round(math.log2(size) / 2)
    return hidden.to(DEVICE, dtype), head.to(DEVICE, dtype)


def full_logits(hidden, head):
    return (hidden.double() @ head.double().T).to(head.dtype)


def assert_same(ours, theirs):
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocabulary", "size"), [(1, 64), (129, 1), (1000, 100), (512, 576)])
def test_the_fused_head_matches_the_reference(vocabulary, size, dtype):
    hidden, head = exact_inputs(len(MIXED), vocabulary, size, dtype)
    sampling = sampling_for(MIXED)
    theirs = sample_reference(full_logits(hidden, head), sampling)
    assert_same(sample_head(hidden, head, sampling, GPU_TILE), theirs)


@pytest.mark.parametrize("rows", [1, 16, 17, 33, 70])
def test_padding_rows_change_nothing(rows):
    hidden, head = exact_inputs(rows, 300, 64, torch.bfloat16)
    sampling = sampling_for((MIXED[:5] * 14)[:rows])
    theirs = sample_reference(full_logits(hidden, head), sampling)
    assert_same(sample_head(hidden, head, sampling, GPU_TILE), theirs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_are_rounded_to_the_models_dtype(dtype):
    head = torch.zeros(200, 64, device=DEVICE, dtype=dtype)
    head[[7, 150], 0], head[150, 1] = 1, 2**-12
    hidden = torch.ones(1, 64, device=DEVICE, dtype=dtype)
    token = sample_head(hidden, head, sampling_for([setting(0)]), GPU_TILE).tokens.item()
    assert token == (150 if dtype == torch.float32 else 7)


@pytest.mark.parametrize(
    ("vocabulary", "tile"),
    [(5000, GPU_TILE), (49280, 4096), pytest.param(248320, GPU_TILE, marks=pytest.mark.gpu)],
)
def test_a_large_vocabulary(vocabulary, tile):
    torch.manual_seed(0)
    logits = (torch.randn(len(MIXED), vocabulary) * 3).to(DEVICE, torch.bfloat16)
    sampling = sampling_for(MIXED)
    assert_same(sample_logits(logits, sampling, tile), sample_reference(logits, sampling))


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([-math.inf, -3, -0.0, 0.0, 0.5, 2]), min_size=1, max_size=40),
    st.builds(
        setting,
        st.sampled_from([0, 0.5, 2]),
        st.sampled_from([1, 2, 7, math.inf]),
        st.sampled_from([0.013, 0.61, 0.93, 1]),
        st.sampled_from([0, 0.1, 1]),
    ),
    st.integers(0, 1000),
)
def test_ties_and_minus_infinity_are_filtered_exactly(values, row_setting, seed):
    logits = torch.tensor([[*values, -1.0]] * 2, device=DEVICE)
    sampling = sampling_for([row_setting] * 2, seed)
    assert_same(sample_logits(logits, sampling, tile=8), sample_reference(logits, sampling))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_logit_is_never_drawn_and_shows_in_the_log_probability(dtype):
    hidden, head = exact_inputs(len(MIXED), 300, 64, dtype)
    head[::3, 5] = torch.nan
    sampling = sampling_for(MIXED)
    ours = sample_head(hidden, head, sampling, GPU_TILE)
    assert_same(ours, sample_reference(full_logits(hidden, head), sampling))
    assert (ours.tokens % 3 != 0).all()
    assert ours.logprobs.isnan().all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_row_with_no_finite_logit_still_gives_a_real_token(value):
    ours = sample_logits(
        torch.full((len(MIXED), 150), value, device=DEVICE), sampling_for(MIXED), 128
    )
    assert ours.tokens.tolist() == [0] * len(MIXED)
    assert ours.logprobs.isnan().all()


@pytest.mark.parametrize("row_setting", [setting(), setting(1, top_k=20, top_p=0.95)])
def test_a_seeded_draw_does_not_depend_on_the_batch(row_setting):
    torch.manual_seed(0)
    hidden, head = (torch.randn(n, 128).to(DEVICE, torch.bfloat16) / 3 for n in (70, 500))
    sampling = sampling_for([setting(0)] * 66 + [row_setting] * 4)
    crowded = sample_head(hidden, head, sampling, GPU_TILE).tokens[66:]
    assert not torch.equal(crowded, full_logits(hidden, head)[66:].argmax(-1))
    for rows in slice(66, 70), slice(50, 70):
        fewer = sampling._replace(slots=sampling.slots[rows], positions=sampling.positions[rows])
        assert torch.equal(sample_head(hidden[rows], head, fewer, GPU_TILE).tokens[-4:], crowded)


def fits(tokens, probabilities):
    """Pearson's chi-squared test, at a significance of 0.001."""
    counts = tokens.cpu().bincount(minlength=len(probabilities))
    possible = probabilities > 0
    expected = probabilities[possible] * len(tokens)
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc((possible.sum() - 1) / 2, statistic / 2)
    return bool(p_value > 0.001) and not counts[~possible].any()


@pytest.mark.parametrize("varying", ["seeds", "positions"])
@pytest.mark.parametrize("row_setting", [setting(0.8), setting(0.8, top_k=20, top_p=0.9)])
def test_draws_follow_the_distribution_and_not_a_slightly_different_one(row_setting, varying):
    """Without a GPU the reference makes the draws, and the kernel is shown to make the same."""
    count, logits = 200_000, torch.linspace(-1, 2, 40).roll(11)
    numbers = {"seeds": torch.full((count,), 5), "positions": torch.full((count,), 9)}
    numbers[varying] = torch.arange(count)
    table = torch.tensor([row_setting] * count)
    sampling = SamplingTensors(torch.arange(count).int(), settings=table, **numbers)
    sampling, rows = (
        SamplingTensors(*(each.to(DEVICE) for each in sampling)),
        logits.to(DEVICE).expand(count, -1),
    )
    tokens = (sample_logits if DEVICE == "cuda" else sample_reference)(rows, sampling).tokens
    first = sampling._replace(slots=sampling.slots[:48], positions=sampling.positions[:48])
    assert torch.equal(sample_logits(rows[:48], first, GPU_TILE).tokens, tokens[:48])

    temperature, *filters = row_setting
    exact = apply_top_k_top_p(logits.double() / temperature, *filters)
    assert fits(tokens, exact.softmax(-1))
    assert not fits(tokens, (exact * 1.05).softmax(-1))


def test_the_references_filters_are_those_of_transformers():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    torch.manual_seed(0)
    theirs = scores = torch.randn(50, 300).double() * 2
    for warper in MinPLogitsWarper(0.05), TopKLogitsWarper(20), TopPLogitsWarper(0.8):
        theirs = warper(None, theirs)
    assert torch.equal(apply_top_k_top_p(scores, 20, 0.8, 0.05), theirs)
