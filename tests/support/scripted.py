"""A server whose model and engine follow a script, for tests of control flow.

Everything else is real: gRPC, the pipeline, the scheduler, the decoders and the cache. It starts in
this process in a fraction of a second. Tests of answers need a real model and engine.
"""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from PIL import Image
from prometheus_client import generate_latest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from telecine_server.assembly import assemble
from telecine_server.config import SchedulerConfig, ServerConfig
from telecine_server.core import MediaLayout, PixelSteps
from telecine_server.engine.base import Engine, Step
from telecine_server.models.adapter import (
    IMAGE_AND_VIDEO,
    ChatTemplate,
    LayoutPlanner,
    ModelAdapter,
)
from telecine_server.models.checkpoint import Checkpoint
from telecine_server.models.config import ModelConfig, ModelOptions
from telecine_server.models.precision import Precision
from tests.support.metrics import MetricsPage

CONTEXT = 8192
DEFAULT_FRAMES = 4
TOKENS_PER_FRAME = 4

_CONTROLS = "<|turn|>", "<|end|>", "<|image|>", "<|video|>", "<|audio|>"
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}: "
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}"
    "{% endfor %}<|end|>{% endfor %}<|turn|>assistant:"
)
_SIZE = 16, 16
_STEPS = PixelSteps((_SIZE,), Image.Resampling.BILINEAR, (1, 1, 1), (0, 0, 0), _SIZE)


@cache
def tokenizer():
    """Each byte is one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(_CONTROLS))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE)


class _Template(ChatTemplate):
    def render(self, conversation, variables):
        return self.processor.apply_chat_template(conversation, tokenize=False, **variables)


class ScriptedPlanner(LayoutPlanner):
    """Each frame is its index in brackets, and then its tokens."""

    def pick_frames(self, index):
        return index.spread_evenly(DEFAULT_FRAMES)

    def video_layout(self, index, indices, size):
        text = "".join(f"[{frame}]" + "<|video|>" * TOKENS_PER_FRAME for frame in indices)
        return MediaLayout("video", text, {"video": len(indices) * TOKENS_PER_FRAME}, _STEPS)

    def image_layout(self, width, height):
        text = "<|image|>" * TOKENS_PER_FRAME
        return MediaLayout("image", text, {"image": TOKENS_PER_FRAME}, _STEPS)


def scripted_model(folder, planner=ScriptedPlanner):
    """It has no tower, so the engine is given 16-pixel frames."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "scripted"}))
    config = ModelConfig(
        Checkpoint(str(folder)),
        torch.device("cpu"),
        ModelOptions(),
        PreTrainedConfig(),
        stored_dtype=None,
        precision=Precision(torch.float32, torch.float32),
        context_length=CONTEXT,
    )
    names = "image", "video", "audio"
    template = _Template(
        tokenizer(),
        placeholders={"image": "<|image|>", "video": "<|video|>"},
        embed_token_ids={name: tokenizer().convert_tokens_to_ids(f"<|{name}|>") for name in names},
    )
    return ModelAdapter(config, planner(config, template, IMAGE_AND_VIDEO))


class ScriptedEngine(Engine):
    """Answers each prompt with `reply(prompt_text)`. Among choices, it picks the reply's first.

    A test may clear `unpaused` to hold every answer back, from any thread, or have `reply` raise.
    """

    name, max_model_len, dtype, modalities = "scripted", CONTEXT, torch.float32, IMAGE_AND_VIDEO

    def __init__(self, reply=lambda prompt: "A", kv_cache_capacity=10**6):
        self.reply, self.kv_cache_capacity = reply, kv_cache_capacity
        self.unpaused = threading.Event()
        self.unpaused.set()
        self.requests = []  # All that have reached it, in order. Choices make two each.
        self.running = 0

    @property
    def prompts(self):
        return [tokenizer().decode(request.token_ids) for request in self.requests]

    async def warm_up(self):
        pass

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            while not self.unpaused.is_set():
                await asyncio.sleep(0.005)
            reply = self.reply(tokenizer().decode(request.token_ids)) + "<|end|>"
            token_ids = tokenizer().encode(reply)
            for number, token in enumerate(token_ids[: request.max_tokens], 1):
                await asyncio.sleep(0)
                logprobs = dict.fromkeys(request.scored_tokens, -10.0) | {token: 0.0}
                yield Step(token, self.name, logprobs=logprobs, stopped=number == len(token_ids))
        finally:
            self.running -= 1

    @property
    def progress(self):
        return len(self.requests)

    async def ping(self):
        pass

    def close(self):
        pass


def scripted_config(folder, scheduler=None, **changes):
    """`scheduler` is a dictionary of the limits that differ from the defaults."""
    (folder / "root").mkdir(parents=True, exist_ok=True)
    defaults = {
        "engine": "transformers",
        "decoder": "pyav",
        "listen": "127.0.0.1:0",
        "media_roots": [folder / "root"],
        "scheduler": SchedulerConfig(**scheduler or {}),
    }
    return ServerConfig("scripted", folder / "cache", **(defaults | changes))


def scripted_components(config, engine, planner=ScriptedPlanner):
    """An async context manager for the server's components, with no listener."""
    model = scripted_model(config.cache_dir.parent / "model", planner)
    return assemble(config, lambda *_: (model, None), lambda *_: engine)


def metrics_page():
    """This process's metrics, which all of its scripted servers share."""
    return MetricsPage(generate_latest().decode())


def watch_metrics():
    """Returns a function that gives a metric's growth since now."""
    before = metrics_page()
    return lambda name, **labels: metrics_page().growth_since(before, name, **labels)


@dataclass
class ScriptedServer:
    address: str
    engine: ScriptedEngine
    root: Path
    cache: Path


@asynccontextmanager
async def scripted_server(folder, engine=None, **changes):
    """Serves gRPC on the running loop. At the end, open calls are dropped as in a crash.

    `changes` are fields of `ServerConfig`: give `listen` to start again at an earlier address.
    """
    from telecine_server.api.auth import AuthConfig
    from telecine_server.api.grpc import InferenceService
    from telecine_server.api.listeners import GrpcListener

    engine, config = engine or ScriptedEngine(), scripted_config(folder, **changes)
    listener = GrpcListener(config, AuthConfig(None, None, None, None))
    async with scripted_components(config, engine) as components:
        await listener.start(InferenceService(components))
        try:
            yield ScriptedServer(str(listener.address), engine, folder / "root", config.cache_dir)
        finally:
            await listener.stop(0)


@contextmanager
def scripted_server_thread(folder, engine=None, **changes):
    """As `scripted_server`, on a thread of its own, for the blocking client and the commands."""
    started, stopping = Future(), Future()

    async def serve():
        try:
            async with scripted_server(folder, engine, **changes) as server:
                started.set_result(server)
                await asyncio.wrap_future(stopping)
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield started.result()
    finally:
        stopping.set_result(None)
        thread.join()
