"""Model adapters, their plans and their prompts, with no server and no file."""

from functools import lru_cache
from types import SimpleNamespace

import torch

from telecine_media.frame_sampling import FrameSampling
from telecine_server.core import MediaId, Message, Request, VideoPart
from telecine_server.inputs.planner import plan_video
from telecine_server.inputs.prompt import PromptBuilder
from telecine_server.models.config import ModelOptions
from telecine_server.models.registry import load_adapter
from tests.support.media import plain_index

_READER = SimpleNamespace(plan_decode=lambda track: SimpleNamespace(colour="rgb"))
_KEPT_MODELS = 6  # A published tokenizer takes hundreds of megabytes.


@lru_cache(_KEPT_MODELS)
def adapter_of(folder, **video):
    return load_adapter(str(folder), torch.device("cpu"), ModelOptions("float32", video=video))


@lru_cache(_KEPT_MODELS)
def builder_of(model):
    return PromptBuilder(model.template)


def lay_out(model, seconds=3600, size=(1920, 1080), **sampling):
    """The layout and the plan of a video with 10 frames a second."""
    pts = range(0, round(seconds * 100), 10)
    index = plain_index(pts, [0], stored_width=size[0], stored_height=size[1])
    return plan_video(model, _READER, index, FrameSampling(**sampling))


def draft_of(model, turns, **options):
    """The draft for (role, parts) pairs, in which each part is a text or a layout."""
    layouts = [part for _, parts in turns for part in parts if not isinstance(part, str)]
    media = VideoPart(MediaId(""))  # The prompt follows from the layouts alone.
    messages = [
        Message(role, [part if isinstance(part, str) else media for part in parts])
        for role, parts in turns
    ]
    return builder_of(model).draft(Request(messages, **options), layouts)


def prompt_of(model, turns, **options):
    return builder_of(model).expand(draft_of(model, turns, **options))
