"""What this host has for running a model on a GPU, and what to do about what it lacks."""

import ctypes
import os
import shutil
from functools import cache
from pathlib import Path

import torch

# The first NVIDIA driver that runs each major version of CUDA.
_LEAST_DRIVER = {12: 525, 13: 580}


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def int8_saturates(device: torch.device) -> bool:
    """Whether 8-bit products are wrong there. Without VNNI, x86 sums pairs of them in 16 bits."""
    cpu = torch.cpu.get_capabilities()
    is_x86 = device.type == "cpu" and cpu["architecture"] == "x86_64"
    return is_x86 and not (cpu["avx_vnni"] or cpu["avx512_vnni"])


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queues a copy to the device. From memory that is not pinned, it would wait for the GPU."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_aside(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to the device on a side stream, so that it overlaps the work that is queued there."""
    if device.type != "cuda":
        return tensor
    with torch.cuda.stream(_side_stream(device)):
        moved = tensor.to(device)
    moved.record_stream(torch.cuda.current_stream(device))
    return moved


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def limit_threads(device: torch.device, cores: int) -> None:
    """Keeps torch within a CPU quota, which it does not read, unless the user has set a number."""
    if cores >= torch.get_num_threads() or "OMP_NUM_THREADS" in os.environ:
        return
    torch.set_num_threads(cores)
    if device.type == "cpu":  # For the engine's process. On a GPU, vLLM limits its own threads.
        os.environ["OMP_NUM_THREADS"] = str(cores)


def why_no_gpu() -> str:
    if not torch.version.cuda:
        return "this torch has no CUDA, so install a build that has"
    needed, found = int(torch.version.cuda.partition(".")[0]), driver_cuda_version()
    driver = f"NVIDIA driver {_LEAST_DRIVER[needed]} or later" if needed in _LEAST_DRIVER else ""
    if not found:
        return f"it needs {driver or 'an NVIDIA driver'}, and in a container --gpus all"
    if found < needed:
        return (
            f"the driver runs CUDA {found}, and this torch needs CUDA {needed}: "
            f"install {driver or 'a newer one'}"
        )
    return "the driver shows none: check nvidia-smi and CUDA_VISIBLE_DEVICES"


def driver_cuda_version() -> int:
    """The newest major version of CUDA that the driver runs, or 0 with no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def has_cuda_toolkit() -> bool:
    """Whether nvcc is where FlashInfer and DeepGEMM look for it."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin/nvcc").exists()
    return bool(shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def has_c_compiler() -> bool:
    """Triton builds a launcher for each kernel with it."""
    return any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
