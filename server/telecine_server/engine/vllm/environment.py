"""The settings that vLLM reads from the environment, which must be in place before its import."""

import os
import runpy
from pathlib import Path

import torch

_INTERPRETER_SITE = Path(__file__).with_name("interpreter_site")


def prepare_environment(device: torch.device) -> None:
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_ALLOW_INSECURE_SERIALIZATION="0",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        # vLLM's processes would otherwise listen for each other on the host's outside address.
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    # At WARNING, vLLM prints a line for every weight that it casts.
    defaults = {"VLLM_LOGGING_STREAM": "ext://sys.stderr", "VLLM_LOGGING_LEVEL": "ERROR"}
    if device.type == "cpu":
        defaults |= {
            "VLLM_CPU_KVCACHE_SPACE": "2",
            # The decoders and the vision tower share these cores.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # Enough to bridge the gaps between a step's operations, where waking would cost more.
            "GOMP_SPINCOUNT": "30000",
            # Runs the model in the engine's own process, which saves starting a third.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
        if os.environ.get("TRITON_INTERPRET") == "1":
            defaults["VLLM_USE_V2_MODEL_RUNNER"] = "1"
            runpy.run_path(str(_INTERPRETER_SITE / "sitecustomize.py"))
            paths = [str(_INTERPRETER_SITE), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
