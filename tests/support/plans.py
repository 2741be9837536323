"""Families and their plans, with no server and no file."""

from functools import lru_cache
from types import SimpleNamespace

import torch

from telecine_media.frame_sampling import FrameSampling
from telecine_server.inputs.planner import Planner
from telecine_server.models.family import ModelOptions
from telecine_server.models.load import load_family
from tests.support.media import plain_index

_READER = SimpleNamespace(plan_decode=lambda track: SimpleNamespace(colour="rgb"))


@lru_cache(6)  # A published tokenizer takes hundreds of megabytes.
def family_of(folder, **video):
    return load_family(str(folder), torch.device("cpu"), ModelOptions("float32", video=video))


def lay_out(family, seconds=3600, size=(1920, 1080), **sampling):
    """The layout and the plan of a video with 10 frames a second."""
    pts = range(0, round(seconds * 100), 10)
    index = plain_index(pts, [0], stored_width=size[0], stored_height=size[1])
    return Planner(family, _READER).lay_out(index, FrameSampling(**sampling))
