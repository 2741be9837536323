"""vLLM's settings on a CPU."""

import os

import torch

from telecine_server.engine.vllm import defaults, environment


def test_the_kv_cache_fits_a_container_and_yields_to_the_users_option(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(defaults, "usable_memory", lambda: 2**30)
    environment.prepare_environment(torch.device("cpu"))
    assert "VLLM_CPU_KVCACHE_SPACE" not in os.environ  # It would override any argument.
    assert defaults.default_arguments(None)["kv_cache_memory_bytes"] == 2**28
