"""LoRA adapters and quantised checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from telecine_server.device import choose_device, int8_saturates
from telecine_server.engine.select import start_engine
from telecine_server.errors import CannotStart
from telecine_server.models.config import ModelOptions
from telecine_server.models.lora import Lora
from telecine_server.models.registry import load_adapter
from tests.support.family_cases import assert_matches, assert_parity, family_cases
from tests.support.in_process import settings_for
from tests.support.lookalikes import write_lookalike
from tests.support.servers import serving

LAYER = "model.language_model.layers.0.self_attn.v_proj"


def write_lora(folder, layer):
    """Returns what it adds to the layer's weight."""
    folder.mkdir()
    torch.manual_seed(1)
    down, up = torch.randn(4, 128) / 11, torch.randn(64, 4) / 4
    weights = {f"base_model.model.{layer}.lora_{n}.weight": w for n, w in (("A", down), ("B", up))}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return 2 * up @ down


@pytest.mark.full
def test_a_lora_gives_the_answers_of_the_merged_model(checkpoint, cases, tmp_path):
    change = write_lora(tmp_path / "lora", LAYER)
    merged = write_lookalike(
        "qwen3_vl", tmp_path / "merged", lambda m: m.get_parameter(f"{LAYER}.weight").add_(change)
    )
    options = "--lora", tmp_path / "lora", "--dtype", "bfloat16"
    with serving(checkpoint("qwen3_vl"), "vllm", tmp_path, *options) as server:
        assert_parity(server, family_cases("qwen3_vl", merged, tmp_path), 0.15)
        query, unadapted = cases("qwen3_vl")["video"]
        with pytest.raises(AssertionError):
            assert_matches(server.client.generate(query), unadapted, 0.15)
        assert server.client.info().options["lora"]


@pytest.mark.parametrize(
    "layer",
    [
        "model.visual.merger.linear_fc1",
        "model.connector.modality_projection.proj",
        "model.vision_tower.encoder.layer.0.attention.q_proj",
        "model.multi_modal_projector.linear_1",
    ],
)
def test_a_lora_on_the_tower_or_connector_is_refused(tmp_path, layer):
    write_lora(tmp_path / "lora", layer)
    with pytest.raises(CannotStart, match="merge it into the model"):
        Lora(str(tmp_path / "lora"))


def quantise(source, folder, pattern):
    """To compressed-tensors' W8A8, which vLLM runs on a CPU too."""
    shutil.copytree(source, folder)
    weights = load((source / "model.safetensors").read_bytes())
    for name in [name for name in weights if any(f"{end}.weight" in name for end in pattern)]:
        plain = weights[name].float()
        scale = weights[f"{name}_scale"] = plain.abs().amax(1, keepdim=True) / 127
        weights[name] = (plain / scale).round().to(torch.int8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    common = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": [f"re:.*{end}$" for end in pattern],
        "weights": common | {"strategy": "channel"},
        "input_activations": common | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("has_vnni", [False, True])
def test_8_bit_activations_are_refused_where_they_overflow(
    checkpoint, tmp_path, monkeypatch, has_vnni
):
    cpu = {"architecture": "x86_64", "avx_vnni": False, "avx512_vnni": has_vnni}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert int8_saturates(torch.device("cpu")) != has_vnni
    assert not int8_saturates(torch.device("cuda"))
    if not has_vnni:
        folder = str(quantise(checkpoint("qwen3_vl"), tmp_path / "model", ["o_proj"]))
        model = load_adapter(folder, torch.device("cpu"), ModelOptions())
        with pytest.raises(CannotStart, match="no VNNI"):
            start_engine("vllm", model, settings_for(folder, tmp_path), None, None)


@pytest.mark.full
@pytest.mark.skipif(int8_saturates(choose_device()), reason="this CPU has no VNNI")
@pytest.mark.parametrize("tower_too", [False, True])
def test_a_quantised_checkpoint(checkpoint, cases, tmp_path, tower_too):
    """A quantised tower is vLLM's to run, so that checkpoint takes the general route."""
    layers = ["o_proj", "down_proj"]
    if tower_too:
        layers.append("attn.proj")
    model = quantise(checkpoint("qwen3_vl"), tmp_path / "model", layers)
    # Under Triton's interpreter, vLLM's own Qwen3-VL gives NaN for a video in bfloat16.
    dtype = "float32" if tower_too else "auto"
    with serving(model, "vllm", tmp_path, "--dtype", dtype) as server:
        for query, expected in cases("qwen3_vl").values():
            answer = server.client.generate(query)
            if tower_too:  # vLLM's processor writes one pair of marks fewer around a video.
                assert answer.logprobs
                if "video" in str(query).lower():
                    continue
            assert_matches(answer, expected, 0.15)
        assert (server.metric("telecine_encodes_total") == 0) == tower_too
