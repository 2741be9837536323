"""The settings that vLLM reads from the environment, which must be in place before its import."""

import os
import runpy
import sysconfig
from pathlib import Path

import torch

from telecine_server.device import has_cuda_toolkit

_SITE = Path(__file__).with_name("site")


def prepare_environment(device: torch.device) -> None:
    """Sets vLLM's variables for this process and its children. A user's value beats a default."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_ALLOW_INSECURE_SERIALIZATION="0",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        # vLLM's processes would otherwise listen for each other on the host's outside address.
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    defaults = {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    if device.type == "cuda":
        # That sampler needs nvcc during warm-up, and telecine's kernels do nearly all the sampling.
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if not has_cuda_toolkit():
            defaults["VLLM_USE_DEEP_GEMM"] = "0"
        # FlashInfer runs ninja from the PATH, which lacks it unless the environment is activated.
        _add_path("PATH", sysconfig.get_path("scripts"), first=False)
    else:
        defaults |= {
            # The decoders and the vision tower share these cores.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # OpenMP's threads spin between a step's operations, since waking would cost more.
            "GOMP_SPINCOUNT": "30000",
            # The model runs in the engine's own process, which saves starting a third process.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
        if os.environ.get("TRITON_INTERPRET") == "1":
            defaults["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    runpy.run_path(str(_SITE / "sitecustomize.py"))
    _add_path("PYTHONPATH", str(_SITE), first=True)


def _add_path(variable: str, folder: str, first: bool) -> None:
    others = [path for path in os.environ.get(variable, "").split(os.pathsep) if path]
    if folder not in others:
        os.environ[variable] = os.pathsep.join([folder, *others] if first else [*others, folder])
