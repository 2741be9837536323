"""The memory plan, over a table of cards and models."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_server.errors import CannotStart
from telecine_server.memory.card import GIB, Card
from telecine_server.memory.footprint import Batch
from telecine_server.memory.plan import USEFUL_CONTEXT, PlanOptions, plan_memory
from telecine_server.memory.refusal import refusal
from telecine_server.memory.startup import estimate, plan_or_refuse
from telecine_server.models.checkpoint import Checkpoint
from tests.support.in_process import settings_for
from tests.support.model_sizes import CONFIGS, write_config

# The GiB that CUDA reports, and those that one context takes, from users' logs of vLLM.
CARDS = {
    "L4": (22.03, 0.2),
    "A10G": (22.06, 0.3),
    "RTX 4090": (23.52, 0.45),
    "A100 40 GB": (39.49, 0.5),
    "L40S": (44.42, 0.5),
    "H100": (79.19, 0.6),
    "H200": (139.8, 0.6),
}
SMALL = "Qwen3-VL-8B", "Qwen3.5-9B", "Qwen2.5-VL-7B"


def card_of(name):
    total, context = CARDS[name]
    return Card(int(total * GIB), int((total - context) * GIB))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    def footprint(name, **changes):
        folder = write_config(name, tmp_path_factory.mktemp("config"), **changes)
        return estimate(Checkpoint(str(folder)), runs_tower=True)

    plain = cache(footprint)
    return lambda name, **changes: footprint(name, **changes) if changes else plain(name)


@pytest.mark.parametrize(
    ("name", "billions", "kv_kib"),
    [("Qwen3-VL-8B", 8.77, 144), ("Qwen3.5-9B", 9.41, 32), ("Qwen2.5-VL-7B", 8.29, 56)],
)
def test_weights_and_kv_cache_have_their_published_sizes(model, name, billions, kv_kib):
    weights = model(name).weights
    assert (weights.vision + weights.language) / 2e9 == pytest.approx(billions, abs=0.01)
    assert model(name).kv_per_token == kv_kib * 1024


@pytest.mark.parametrize(
    "name", ["qwen3_vl_moe", "internvl", "llava_onevision", "gemma3", "gemma2"]
)
def test_the_weights_are_those_in_the_checkpoint(checkpoint, name):
    stored = Checkpoint(str(checkpoint(name)))
    sizes = {key: 2 * weight.numel() for key, weight in stored.weights("").items()}
    vision = sum(size for key, size in sizes.items() if re.search("vis|projector|newline", key))
    weights = estimate(stored, runs_tower=False).weights
    assert (weights.vision, weights.language) == (vision, sum(sizes.values()) - vision)


@pytest.mark.parametrize("name", SMALL)
def test_activations_are_not_underestimated(model, name):
    assert model(name).activations(Batch(8192, 256)) > 1.8 * GIB


@pytest.mark.parametrize("card", [*map(card_of, CARDS), Card.sold_as(24)], ids=[*CARDS, "24 GB"])
@pytest.mark.parametrize("name", SMALL)
def test_models_of_7_to_9_billion_fit_every_card(model, name, card):
    plan = plan_memory(card, model(name), PlanOptions())
    assert plan.fits
    assert plan.max_model_len >= (26000 if name == "Qwen2.5-VL-7B" else 16000)


@pytest.mark.parametrize("card", [name for name, (total, _) in CARDS.items() if total > 39])
@pytest.mark.parametrize("name", CONFIGS)
def test_from_40_gb_the_context_is_near_plain_vllms(model, name, card):
    """Plain vLLM is given only 1.5 GiB for activations, graphs and its tower, in its favour."""
    needs, card = model(name), card_of(card)
    kv_cache = 0.92 * card.total - needs.weights.vision - needs.weights.language - 1.5 * GIB
    plain = min(max(kv_cache, 0) / needs.kv_per_token, needs.context)
    assert plan_memory(card, needs, PlanOptions()).max_model_len >= 0.8 * plain


def test_a_large_card_gives_every_part_its_full_share(model):
    plan = plan_memory(card_of("H100"), model("Qwen3-VL-8B"), PlanOptions(device_cache_bytes=10**9))
    assert (plan.max_model_len, plan.batch, plan.cache) == (262144, (8192, 256), 10**9)
    assert plan.decoders
    assert plan.speech
    assert plan.tower_pixels >= 2 * 4096**2  # Qwen's largest image, which goes in as two frames.


OPTIONS = st.builds(
    PlanOptions,
    dtype=st.sampled_from(["auto", "float32"]),
    max_model_len=st.none() | st.integers(2, 128000),
    device_cache_bytes=st.integers(0, 20 * GIB),
    decoder=st.sampled_from(["auto", "pyav", "nvdec"]),
    vllm_options=st.fixed_dictionaries(
        {},
        optional={
            "kv_cache_dtype": st.just("fp8"),
            "quantization": st.just("fp8"),
            "tensor_parallel_size": st.sampled_from([2, 4]),
            "max_num_batched_tokens": st.integers(2048, 16384),
        },
    ),
)


@given(st.sampled_from([*CONFIGS]), st.floats(4, 200), OPTIONS)
def test_the_shares_fit_the_card_and_the_kv_cache_comes_first(model, name, gb, options):
    card = Card.sold_as(gb)
    plan = plan_memory(card, model(name), options)
    worker = plan.decoders.worker if plan.decoders else 0
    assert plan.vllm + plan.tower_weights + plan.server + worker + card.context < card.free
    assert plan.cache <= options.device_cache_bytes
    assert plan.decoders or options.decoder != "nvdec"
    if plan.max_model_len < (options.max_model_len or USEFUL_CONTEXT):
        assert (plan.cache, plan.speech, plan.tower) == (0, 0, GIB // 2)
    if plan.fits:
        # vLLM needs a block for each sequence, and a hybrid Qwen's state fills three.
        assert plan.kv_cache >= plan.batch.max_num_seqs * plan.needs.state_per_sequence / 3


@given(st.sampled_from([*CONFIGS]), st.floats(4, 200), OPTIONS)
def test_each_remedy_in_a_refusal_works(model, name, gb, options):
    plan = plan_memory(Card.sold_as(gb), model(name), options)
    remedies = "" if plan.fits else refusal(plan).partition("It would fit with ")[2]
    for remedy in filter(None, remedies.split(" or ")):
        card, changed, vllm = plan.card, options, dict(options.vllm_options)
        match remedy.split():
            case ["--max-model-len", tokens]:
                changed = replace(options, max_model_len=int(tokens))
            case ["--decoder", decoder]:
                changed = replace(options, decoder=decoder)
            case ["--tensor-parallel", gpus]:
                vllm["tensor_parallel_size"] = int(gpus)
            case ["a", "card", "of", size, "GB"]:
                card = Card.sold_as(int(size))
            case [flag, value]:
                vllm[flag.removeprefix("--").replace("-", "_")] = value
        assert plan_memory(card, plan.model, replace(changed, vllm_options=vllm)).fits, remedy


def test_a_refusal_gives_the_figures_and_what_would_fit(model):
    said = refusal(plan_memory(card_of("A100 40 GB"), model("Qwen3-VL-32B"), PlanOptions()))
    assert "62.1 GiB of weights" in said
    assert said.endswith("--quantization fp8 or --tensor-parallel 2 or a card of 80 GB")
    busy = card_of("H100")._replace(free=10 * GIB)
    assert "no other process" in refusal(plan_memory(busy, model("Qwen3-VL-8B"), PlanOptions()))


def test_vllms_share_can_be_set_and_the_rest_yields(model):
    options = PlanOptions(vllm_options={"gpu_memory_utilization": 0.9, "max_num_seqs": 3})
    plan = plan_memory(card_of("H100"), model("Qwen3-VL-8B"), options)
    assert plan.vllm == int(0.9 * plan.card.total) <= plan.left_for_vllm
    assert plan.batch.max_num_seqs == 3
    options = PlanOptions(vllm_options={"gpu_memory_utilization": 0.99})
    plan = plan_memory(card_of("H100"), model("Qwen3-VL-8B"), options)
    assert (plan.batch, plan.server) == ((8192, 256), GIB // 2)


@pytest.mark.parametrize("value", ["many", 0, None, float("nan")])
def test_a_vllm_option_that_is_no_size_is_refused(tmp_path, value):
    settings = settings_for("model", tmp_path, vllm_options={"tensor_parallel_size": value})
    with pytest.raises(CannotStart, match="tensor_parallel_size must be from 1"):
        plan_or_refuse(card_of("L4"), None, settings, runs_tower=True)


def test_a_model_that_cannot_be_sized_is_left_to_vllm(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    settings = settings_for(tmp_path, tmp_path)
    plan = plan_or_refuse(card_of("H100"), Checkpoint(str(tmp_path)), settings, runs_tower=False)
    assert plan.vllm > 0.8 * plan.card.total
    assert "taken to fill half" in caplog.text


@pytest.mark.parametrize(
    ("quantisation", "bits"),
    [
        ({"quant_method": "fp8", "ignored_layers": ["lm_head", "model.visual"]}, 8),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["visual"]}, 4.5),
        ({"config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4}}}}, 4.5),
        ({"quant_method": "gptq", "bits": 4, "ignore": ["re:.*layers.*"]}, 16),
    ],
)
def test_a_quantised_checkpoint_is_sized_by_its_bits(model, quantisation, bits):
    plain = model("Qwen3-VL-8B").weights
    weights = model("Qwen3-VL-8B", quantization_config=quantisation).weights
    saved = plain.quantisable * (1 - bits / 16)
    assert weights.language == pytest.approx(plain.language - saved)


def test_every_published_config_has_a_plan(real_data, tmp_path):
    sizes = {}
    for path in (real_data / "checkpoints").glob("qwen*/config*.json"):
        if "omni" not in json.loads(path.read_text())["model_type"]:
            shutil.copyfile(path, tmp_path / "config.json")
            needs = estimate(Checkpoint(str(tmp_path)), runs_tower=True)
            plan = plan_memory(card_of("H100"), needs, PlanOptions())
            assert plan.max_model_len >= min(32768, needs.context)
            sizes[path.parent.name] = plan.weights / GIB
    # Tied heads, experts, and a mixture of FP8 and NVFP4.
    expected = {"qwen3_vl": 8.3, "qwen3_vl_moe": 57.9, "qwen3_6": 20.5}
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, rel=0.05)
