"""Starts `vllm serve`, with its defaults or at its best."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.versus.systems.process import PeerFailed, peer_process
from benchmarks.versus.systems.vllm_client import VllmClient
from benchmarks.versus.work import Setup

_FIT = -1  # As telecine does: the longest prompt that the model and the memory allow.
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_PRIVATE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextmanager
def start(setup: Setup, at_best: bool) -> Iterator[VllmClient]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments, env = _settings(setup, at_best)
    # The same server as `vllm serve`, whose script the CPU build cannot run.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", setup.model]
    command += "--host", "127.0.0.1", "--port", str(port), *arguments
    command += "--allowed-local-media-path", str(setup.workspace)
    with peer_process(command, _PRIVATE | env, setup.log) as server:
        client = VllmClient(f"http://127.0.0.1:{port}", at_best, setup.vllm_decode_threads)
        client.settings |= {"arguments": arguments, "environment": env}
        while not client.is_up():
            if server.poll() is not None:
                raise PeerFailed(f"vLLM did not start: see {setup.log}")
            time.sleep(0.5)
        yield client


def _settings(setup: Setup, at_best: bool) -> tuple[list[str], dict[str, str]]:
    on_cpu, cores = not torch.cuda.is_available(), len(os.sched_getaffinity(0))
    arguments = ["--dtype", setup.dtype, "--max-model-len", str(setup.max_model_len or _FIT)]
    arguments += ["--enable-prompt-tokens-details", "--generation-config", "vllm"]
    arguments += ["--trust-request-mm-kwargs"]  # Each request gives its own frame count.
    env = {}
    if on_cpu:  # As telecine runs its own engine there.
        arguments += "--enforce-eager", "--skip-mm-profiling"
        env |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if at_best:
        arguments += "--enable-prefix-caching", "--renderer-num-workers", str(min(cores, 8))
        arguments += ["--disable-uvicorn-access-log"]
        if _is_hybrid(setup.model):  # Or its questions share little of a video's prefill.
            arguments += "--prefix-match-unit", "16"
        if on_cpu:
            arguments += "--block-size", "32"
            env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # One process less to copy pixels to.
            # As in telecine: idle threads would spin on the cores that its decoder needs.
            env |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "30000"}
        arguments += setup.vllm_best_arguments
    return arguments, env


def _is_hybrid(model: str) -> bool:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model).get_text_config()
    return "linear_attention" in (getattr(config, "layer_types", None) or ())
