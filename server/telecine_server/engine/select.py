"""Picks and starts an engine."""

from importlib.metadata import distributions
from importlib.util import find_spec

import torch

from telecine_server.config import Settings
from telecine_server.device import has_c_compiler, why_no_gpu
from telecine_server.engine.base import Engine
from telecine_server.errors import CannotStart, first_line
from telecine_server.memory.plan import MemoryPlan
from telecine_server.models.family import Family
from telecine_server.models.general import General
from telecine_server.models.lora import Lora


def engine_name(asked: str) -> str:
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise CannotStart("vLLM is not installed: install telecine's vllm extra")
    if asked == "auto":
        return "vllm" if installed else "transformers"
    return asked


def vllm_obstacle(device: torch.device) -> str | None:
    """Why the installed vLLM would crash on this host, if it would."""
    if device.type == "cuda":
        return None if has_c_compiler() else "vLLM's Triton kernels need a C compiler: install gcc"
    # The official wheel's version has no label, or that of its CUDA.
    labels = (found.version.partition("+")[2] for found in distributions(name="vllm"))
    if any(not label or label.startswith("cu") for label in labels):
        return f"this vLLM needs a GPU, and {why_no_gpu()}. --engine transformers runs on a CPU"
    return None


def check_max_model_len(context: int | None, settings: Settings) -> None:
    asked = settings.max_model_len
    # With hf_overrides the context may have been stretched, and vLLM checks the length itself.
    if asked and context and asked > context and "hf_overrides" not in settings.vllm_options:
        raise CannotStart(f"--max-model-len {asked} is over the model's {context}")


def start_engine(
    name: str, family: Family, settings: Settings, lora: Lora | None, memory: MemoryPlan | None
) -> Engine:
    if name == "vllm":
        from telecine_server.engine.vllm.environment import prepare_environment

        prepare_environment(family.device)
        from telecine_server.engine.vllm.engine import VllmEngine

        return VllmEngine(family, settings, lora, memory)

    for needs_vllm, what in [
        (isinstance(family, General), f"a {family.checkpoint.model_type} model"),
        (hasattr(family.config, "quantization_config"), "a quantised checkpoint"),
        (lora, "--lora"),
        (settings.vllm_options, f"the option {next(iter(settings.vllm_options), '')}"),
    ]:
        if needs_vllm:
            raise CannotStart(f"{what} needs the vllm engine, from telecine's vllm extra")
    if not (max_model_len := settings.max_model_len or family.context_length):
        raise CannotStart("the model does not state its context length: give --max-model-len")
    from telecine_server.engine.reference import TransformersEngine

    try:
        return TransformersEngine(family, max_model_len)
    except (OSError, ValueError, RuntimeError) as error:
        raise CannotStart(
            f"transformers cannot serve {settings.model}: {first_line(error)}"
        ) from error
