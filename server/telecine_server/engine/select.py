"""Picks and starts an engine."""

from importlib.util import find_spec

from telecine_server.engine.base import Engine
from telecine_server.errors import CannotStart
from telecine_server.models.family import Family
from telecine_server.settings import Settings


def engine_name(asked: str) -> str:
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise CannotStart("vLLM is not installed: install telecine's vllm extra")
    if asked == "auto":
        return "vllm" if installed else "transformers"
    return asked


def start_engine(name: str, family: Family, max_model_len: int, settings: Settings) -> Engine:
    if name == "transformers":
        from telecine_server.engine.reference import TransformersEngine

        return TransformersEngine(family)

    from telecine_server.engine.vllm.environment import prepare_environment

    prepare_environment(family.device)
    from telecine_server.engine.vllm.engine import VllmEngine

    return VllmEngine(family, max_model_len, settings)
