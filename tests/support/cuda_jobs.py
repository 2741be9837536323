"""Work for a process that has CUDA: the GPU if there is one, and otherwise the stand-in."""

import asyncio
import gc
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from telecine_media.audio import SAMPLE_RATE
from telecine_server import assembly, loading
from telecine_server.asr.whisper import Whisper
from telecine_server.asr.windows import Window
from telecine_server.encode import batcher
from telecine_server.encode.device_pixels import DevicePixels
from telecine_server.engine.base import Engine, Step
from telecine_server.errors import UserFacingError
from telecine_server.memory.card import Card
from telecine_server.memory.plan import MemoryPlan, PlanOptions
from telecine_server.memory.startup import estimate
from telecine_server.models.adapter import IMAGE_AND_VIDEO
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.config import ModelOptions
from telecine_server.models.qwen3_vl import Qwen3VLTower, plain_forward
from telecine_server.models.registry import load_adapter
from tests.support.cuda_stand_in import events, runtime
from tests.support.in_process import in_process


def cuda_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    if not torch.cuda.is_available():
        assert os.environ["TRITON_INTERPRET"] == "1"
        runtime.install()


def _mixed_devices():
    def encode(self, pixels, layout):
        return original(self, pixels, layout) + torch.zeros(self.embedding_width)

    original = Qwen3VLTower.encode
    return patch.object(Qwen3VLTower, "encode", encode)


def _tower_on_host():
    return patch.object(torch.nn.ModuleDict, "to", lambda module, device: module)


def _frames_on_host():
    def call(self, frames, track, steps):
        return original(self, frames.cpu(), track, steps)

    original = DevicePixels.__call__
    return patch.object(DevicePixels, "__call__", call)


def _tokens_as_array():
    original = Qwen3VLTower.encode
    return patch.object(Qwen3VLTower, "encode", lambda *arguments: original(*arguments).numpy())


FAULTS = {
    "a host tensor in the tower": _mixed_devices,
    "the tower left on the host": _tower_on_host,
    "host frames for the kernel": _frames_on_host,
    "device tokens read as an array": _tokens_as_array,
}


class VisualSums(Engine):
    """In place of a model. Its one log-probability is the sum of the visuals that it was given."""

    name, max_model_len, dtype, modalities = "sums", 32768, torch.float32, IMAGE_AND_VIDEO
    progress = 0

    def __init__(self, *arguments):
        pass

    async def generate(self, request):
        total = sum(int(visual.data.cpu().sum()) for visual in request.mm_items)
        yield Step(0, self.name, logprobs={0: float(total)})

    async def ping(self):
        pass

    def close(self):
        pass


def answers(settings, queries, fault=None, **replaced):
    """The server's info, each query's answer or refusal, and the stand-in's events for each."""

    async def run():
        async with in_process(settings, **replaced) as server:
            results, recorded = [], []
            for query in queries:
                events.recorded.clear()
                try:
                    results.append(await server.generate(query))
                except UserFacingError as error:
                    results.append(error)
                recorded.append(list(events.recorded))
            return server.info, results, recorded

    with ExitStack() as patches:
        if fault:
            patches.enter_context(FAULTS[fault]())
        return asyncio.run(run())


def answers_on_cpu(settings, queries, **options):
    """With the pixel kernel's arithmetic. On a GPU host, its PyTorch reference does that."""
    with (
        patch.object(assembly, "choose_device", lambda: torch.device("cpu")),
        patch.object(assembly, "runs_kernels", lambda device: True),
        patch.object(batcher, "runs_kernels", lambda device: True),
    ):
        return answers(replace(settings, decoder="pyav"), queries, **options)[1]


def fused_and_plain_tokens(folder, grids):
    """For each grid of random patches, in float32."""
    tower = load_adapter(str(folder), torch.device("cuda"), ModelOptions("float32")).tower
    width, pairs = tower.module.patch_embed.proj.weight[0].numel(), []
    for grid in grids:
        patches = torch.randn(math.prod(grid), width).cuda()
        with torch.no_grad():
            outputs = tower.run_module(patches, *grid), plain_forward(tower.module, patches, *grid)
        pairs.append([tokens.cpu().numpy() for tokens in outputs])
    return pairs


def peak_of_tower(settings, queries, share):
    """With that share for the tower: the answers or refusals, and the most bytes that they took."""
    model = estimate(Checkpoint(settings.model), True)
    plan = MemoryPlan(Card.current(), model, PlanOptions(), tower=share)

    async def run():
        async with in_process(settings, start_engine=VisualSums) as server:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            loaded = torch.cuda.memory_allocated()
            results = await asyncio.gather(*map(server.generate, queries), return_exceptions=True)
            return results, torch.cuda.max_memory_allocated() - loaded

    with patch.object(loading, "plan_or_refuse", lambda *_: plan):
        return asyncio.run(run())


def allocations_beside_vllm(settings):
    """Whether a started server can take its share, and whether it can take a little more."""

    def succeeds(size):
        try:
            torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return False
        return True

    def start_engine(name, model, settings, lora, memory):
        results.extend([succeeds(memory.server), succeeds(memory.server + 2**28)])
        return VisualSums()

    results = []
    gc.collect()
    with patch.object(assembly, "engine_name", lambda asked: "vllm"):
        try:
            answers(settings, [], start_engine=start_engine)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    return results


def whisper_device(share):
    """Where Whisper runs with that share of the GPU, once it has listened to a second of sound."""
    checkpoint = Checkpoint("openai/whisper-tiny")
    checkpoint.fetch_weights()
    whisper = Whisper(checkpoint.folder, torch.device("cuda"), share)
    whisper._model.generation_config.max_length = 8
    windows = [Window(0, np.zeros(SAMPLE_RATE, np.float32))]
    whisper.transcribe(windows, whisper.detect_language(windows, [1]))
    return whisper._model.device.type
