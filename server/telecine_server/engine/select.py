"""Picks and starts an engine."""

from importlib.metadata import distributions
from importlib.util import find_spec

import torch

from telecine_server.config import ServerConfig
from telecine_server.device import has_c_compiler, int8_saturates, why_no_gpu
from telecine_server.engine.base import Engine
from telecine_server.errors import CannotStart, first_line
from telecine_server.memory.plan import MemoryPlan
from telecine_server.models.adapter import ModelAdapter
from telecine_server.models.lora import Lora


def engine_name(asked: str) -> str:
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise CannotStart("vLLM is not installed: install telecine's vllm extra")
    if asked == "auto":
        return "vllm" if installed else "transformers"
    return asked


def vllm_obstacle(device: torch.device) -> str | None:
    """Returns why the installed vLLM would crash on this host, if it would."""
    if device.type == "cuda":
        return None if has_c_compiler() else "vLLM's Triton kernels need a C compiler: install gcc"
    # The official wheel's version has no label, or that of its CUDA.
    labels = (found.version.partition("+")[2] for found in distributions(name="vllm"))
    if any(not label or label.startswith("cu") for label in labels):
        return f"this vLLM needs a GPU, and {why_no_gpu()}. --engine transformers runs on a CPU"
    return None


def check_max_model_len(context: int | None, config: ServerConfig) -> None:
    asked = config.max_model_len
    # With hf_overrides the context may have been stretched, and vLLM checks the length itself.
    if asked and context and asked > context and "hf_overrides" not in config.vllm_options:
        raise CannotStart(f"--max-model-len {asked} is over the model's {context}")


def start_engine(
    name: str,
    model: ModelAdapter,
    config: ServerConfig,
    lora: Lora | None,
    memory: MemoryPlan | None,
) -> Engine:
    if name == "vllm":
        if model.config.has_integer_activations and int8_saturates(model.config.device):
            raise CannotStart(
                "this CPU has no VNNI, so 8-bit activations would overflow and change the answers: "
                "serve the checkpoint that is not quantised, or use a GPU"
            )
        from telecine_server.engine.vllm.environment import prepare_environment
        from telecine_server.engine.vllm.internals import checked_imports

        prepare_environment(model.config.device)
        with checked_imports():
            from telecine_server.engine.vllm.engine import VllmEngine

        return VllmEngine(model, config, lora, memory)

    if feature := _feature_that_needs_vllm(model, config):
        raise CannotStart(f"{feature} needs the vllm engine, from telecine's vllm extra")
    max_model_len = config.max_model_len or model.config.context_length
    if not max_model_len:
        raise CannotStart("the model does not state its context length: give --max-model-len")
    from telecine_server.engine.reference import TransformersEngine

    try:
        return TransformersEngine(model, max_model_len)
    except (OSError, ValueError, RuntimeError) as error:
        raise CannotStart(
            f"transformers cannot serve {config.model}: {first_line(error)}"
        ) from error


def _feature_that_needs_vllm(model: ModelAdapter, config: ServerConfig) -> str | None:
    if model.passes_frames:
        return f"a {model.config.checkpoint.model_type} model"
    if model.config.is_quantized:
        return "a quantised checkpoint"
    if config.lora:
        return "--lora"
    if config.vllm_options:
        return f"the option {next(iter(config.vllm_options))}"
    return None
