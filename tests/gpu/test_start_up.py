"""What `telecine serve` checks, sets and says as it starts on a GPU."""

import json
import logging
import os
import threading
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from telecine_server import device, logs
from telecine_server.engine import select
from telecine_server.engine.vllm.defaults import default_arguments
from telecine_server.engine.vllm.environment import prepare_environment
from telecine_server.memory.card import GIB, Card
from telecine_server.memory.footprint import Footprint
from telecine_server.memory.plan import PlanOptions, plan_memory
from telecine_server.memory.weights import Weights
from tests.support import cuda_stand_in
from tests.support.lookalikes import write_lookalike
from tests.support.model_sizes import CONFIGS
from tests.support.servers import eventually, telecine

CUDA, CPU = torch.device("cuda"), torch.device("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in can be given a size")
def test_what_cannot_fit_is_refused_before_its_weights_are_looked_for(tmp_path):
    model = write_lookalike("qwen3_vl", tmp_path / "model")
    (model / "model.safetensors").unlink()
    config = json.loads((model / "config.json").read_text()) | CONFIGS["Qwen3-VL-32B"]
    (model / "config.json").write_text(json.dumps(config))
    ports = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
    env = os.environ | cuda_stand_in.environment(tmp_path / "events", gib=39.4)
    run = telecine("serve", model, *ports, "--cache-dir", tmp_path / "cache", env=env)
    assert (run.returncode, run.stdout) == (1, "")
    _, refusal = run.stderr.splitlines()
    assert "does not fit" in refusal
    assert "--quantization fp8 or --tensor-parallel 2 or a card of 80 GB" in refusal


def plan(**vllm_options):
    model = Footprint(Weights(GIB, 15 * GIB, 0), runs_tower=True)
    return plan_memory(Card.sold_as(24), model, PlanOptions(vllm_options=vllm_options))


def test_vllm_gets_the_plans_share_and_steps():
    given, planned = default_arguments(plan()), plan()
    assert given["gpu_memory_utilization"] * planned.card.total == pytest.approx(planned.vllm)
    assert (given["max_num_batched_tokens"], given["max_num_seqs"]) == planned.batch == (2048, 16)


@pytest.mark.parametrize("has_toolkit", [False, True])
def test_without_the_cuda_toolkit_vllm_is_kept_from_nvcc(tmp_path, monkeypatch, has_toolkit):
    if has_toolkit:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").touch()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    with patch.dict(os.environ, {"CUDA_HOME": str(tmp_path)}, clear=True):
        prepare_environment(CUDA)
        given = os.environ | default_arguments(plan(kv_cache_dtype="fp8"))
    assert given["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    names = "VLLM_USE_DEEP_GEMM", "gdn_prefill_backend", "attention_backend"
    expected = [None] * 3 if has_toolkit else ["0", "triton", "TRITON_ATTN"]
    assert [given.get(name) for name in names] == expected


def test_vllm_without_a_c_compiler_is_refused(monkeypatch, tmp_path):
    assert select.vllm_obstacle(CUDA) is None
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install gcc" in select.vllm_obstacle(CUDA)


@pytest.mark.parametrize(
    ("driver", "cause"),
    [(0, "--gpus all"), (12, "needs CUDA 13: install NVIDIA driver 580"), (13, "nvidia-smi")],
)
def test_the_official_vllm_without_a_usable_gpu_is_refused(monkeypatch, driver, cause):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "driver_cuda_version", lambda: driver)
    installed = SimpleNamespace(version="0.32.0")
    monkeypatch.setattr(select, "distributions", lambda name: [installed])
    assert cause in select.vllm_obstacle(CPU)
    installed.version = "0.32.0+cpu"
    assert select.vllm_obstacle(CPU) is None


def test_a_long_step_keeps_reporting_until_it_ends(monkeypatch, caplog):
    monkeypatch.setattr(logs, "_REMINDER_SECONDS", 0.01)
    threads = set(threading.enumerate())
    with caplog.at_level(logging.INFO), logs.progress("fetching", lambda: "with 2 GB"):
        eventually(lambda: len(caplog.messages) > 2)
    assert caplog.messages[0] == "fetching"
    assert caplog.messages[1].startswith("still fetching after ")
    assert caplog.messages[1].endswith(" s, with 2 GB")
    eventually(lambda: set(threading.enumerate()) <= threads)
