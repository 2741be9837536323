"""`--dtype auto`, against vLLM's own choice."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from telecine_server.errors import CannotStart
from telecine_server.models import checkpoint as checkpoints
from telecine_server.models.config import ModelConfig, ModelOptions
from tests.support.lookalikes import write_lookalike
from tests.support.published import PUBLISHED

# The formats that vLLM's platforms list, for cards from Ampere on, older cards, and CPUs.
ALL = ["bfloat16", "float16", "float32"]
DEVICES = {"ampere": ("cuda", ALL), "turing": ("cuda", ALL[1:]), "cpu": ("cpu", ALL)}
VLLMS_CHOICES = """
import json, sys, torch, unittest.mock, transformers, vllm.config.model as model
folders, devices = json.loads(sys.argv[1])
def choice(folder, formats):
    supported = [getattr(torch, name) for name in formats]
    model.current_platform = unittest.mock.Mock(supported_dtypes=supported, is_cpu=lambda: False)
    config = transformers.AutoConfig.from_pretrained(folder)
    return str(model._get_and_verify_dtype(folder, config, "auto", is_pooling_model=False))
print(json.dumps({f: {d: choice(f, devices[d][1]) for d in devices} for f in folders}))
"""


def our_choice(folder, device, monkeypatch):
    kind, formats = DEVICES[device]
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: "bfloat16" in formats)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    config = ModelConfig.load(
        checkpoints.Checkpoint(str(folder)), torch.device(kind), ModelOptions()
    )
    return str(config.precision.language)


def naming_dtype(folder, name, **places):
    """A bfloat16 checkpoint whose config has these fields in these parts, and no other dtype."""
    write_lookalike(name, folder)
    config = json.loads((folder / "config.json").read_text())
    for part in "top", "text_config", "vision_config":
        settings = config if part == "top" else config.get(part, {})
        settings.pop("dtype", None)
        settings |= places.get(part, {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_auto_is_vllms_choice(request, tmp_path, monkeypatch):
    bfloat16, float16 = {"dtype": "bfloat16"}, {"dtype": "float16"}
    variants = [
        ("qwen3_vl", {part: {field: "bfloat16"}})
        for part in ("top", "text_config", "vision_config")
        for field in ("dtype", "torch_dtype")
    ]
    variants += [
        ("qwen3_vl", {"top": bfloat16, "text_config": float16}),
        ("qwen3_vl", {"text_config": bfloat16, "vision_config": float16}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),  # A few of its weights are in float32.
        ("gemma2", {"top": bfloat16}),  # It cannot run in float16.
    ]
    folders = [naming_dtype(tmp_path / f"{n}", name, **at) for n, (name, at) in enumerate(variants)]
    for folder in folders[:8]:  # So that only the config can give the answer.
        weights = load_file(folder / "model.safetensors")
        save_file({name: w.half() for name, w in weights.items()}, folder / "model.safetensors")
    if os.environ.get("TELECINE_TEST_DATA"):
        folders += map(request.getfixturevalue("published"), PUBLISHED)

    job = json.dumps([folders, DEVICES], default=str)
    printed = subprocess.check_output([sys.executable, "-c", VLLMS_CHOICES, job], text=True)
    ours = {str(f): {d: our_choice(f, d, monkeypatch) for d in DEVICES} for f in folders}
    assert ours == json.loads(printed.splitlines()[-1])
    assert {choices["ampere"] for choices in ours.values()} == {"torch.bfloat16"}


def test_a_hub_checkpoints_headers_are_read_without_its_weights(tmp_path, monkeypatch):
    def headers(name, revision):
        if name == "private/model":
            raise OSError("not allowed")
        return SimpleNamespace(parameter_count={"F32": 8, "I32": 900, "BF16": 90})

    (naming_dtype(tmp_path, "qwen3_vl") / "model.safetensors").unlink()
    monkeypatch.setattr(checkpoints, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(checkpoints, "get_safetensors_metadata", headers)
    assert our_choice("some/model", "ampere", monkeypatch) == "torch.bfloat16"
    with pytest.raises(CannotStart, match=r"names no dtype.*not allowed"):
        our_choice("private/model", "ampere", monkeypatch)
