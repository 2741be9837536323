"""A whole server on random weights of a published model's size, on vLLM where it is installed."""

import asyncio
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image as Picture
from safetensors.torch import save_file

from benchmarks.gpu_kernels import DEVICE, ON_GPU, Figures
from benchmarks.videos import FOLDER, SECONDS, make_video
from telecine import Image, Message, Query, Video
from telecine_server.config import ServerConfig
from telecine_server.doctor import examine_memory
from telecine_server.logs import log_to_stderr
from telecine_server.memory.card import GIB, Card
from tests.support.in_process import in_process, settings_for
from tests.support.lookalikes import write_lookalike
from tests.support.model_sizes import CONFIGS

_LEAST_SHARE_OF_PLAN = 0.9


def whole_server(name: str) -> Figures:
    """Without a GPU the model and the video are tiny, and the engine is transformers."""
    log_to_stderr()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = write_lookalike(CONFIGS[name]["model_type"], folder / "model")
        if ON_GPU:
            _enlarge(model, CONFIGS[name])
        planned = examine_memory(str(model), None)
        yield {"plan": planned.detail}
        Picture.new("RGB", (1920, 1080) if ON_GPU else (64, 64)).save(folder / "image.png")
        settings = settings_for(model, folder, engine="auto" if ON_GPU else "transformers")
        figures = asyncio.run(_serve(settings, folder / "image.png"))
    yield from figures
    if figures[0]["max_model_len"] < _LEAST_SHARE_OF_PLAN * planned.max_model_len:
        raise RuntimeError(f"the context is far below the plan's {planned.max_model_len} tokens")


def _enlarge(folder: Path, sizes: dict[str, Any]) -> None:
    """Keeps the tiny checkpoint's tokenizer and processor, and replaces its config and weights."""
    tiny = json.loads((folder / "config.json").read_text())
    text = sizes["text_config"] | {"eos_token_id": tiny["text_config"]["eos_token_id"]}
    config = tiny | sizes | {"text_config": text, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        parsed = transformers.AutoConfig.from_pretrained(folder)
        shapes = transformers.AutoModelForImageTextToText.from_config(parsed).state_dict()
    weights = {}
    for name, weight in shapes.items():
        made = torch.ones(weight.shape, dtype=torch.bfloat16, device=DEVICE)
        weights[name] = (made.normal_(std=0.02) if made.ndim > 1 or "bias" in name else made).cpu()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    del made
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


async def _serve(settings: ServerConfig, image: Path) -> list[dict[str, Any]]:
    path = make_video(FOLDER, SECONDS["medium"] if ON_GPU else 2, None)
    video = Video(path) if ON_GPU else Video(path, frames=2, max_pixels=4096)
    queries = {
        "video": Query([Message([video, "What happens?"])], max_tokens=8, logprobs=0),
        "same video": Query([Message([video, "Which?"])], choices=["A", "B"]),
        "sampled": Query([Message([video, "Go on."])], max_tokens=8, temperature=0.7, top_k=20),
        "image": Query([Message([Image(image), "What is it?"])], max_tokens=8, logprobs=5),
    }
    started = time.perf_counter()
    async with in_process(settings) as server:
        info = server.info
        figures = [
            {name: getattr(info, name) for name in ("engine", "dtype", "max_model_len")}
            | {"decoders": [*info.decoders], "start_seconds": time.perf_counter() - started}
        ]
        for name, query in queries.items():
            started = time.perf_counter()
            answer = await server.generate(query)
            receipt, (media,) = answer.receipt, answer.receipt.media
            scores = [
                *(each.logprob for each in answer.logprobs),
                *answer.choice_probabilities.values(),
            ]
            is_repeat = name in ("same video", "sampled")
            if not all(map(math.isfinite, scores)) or (media.visual_cache == "miss") == is_repeat:
                raise RuntimeError(f"{name}: {answer}")
            figures.append(
                {"query": name, "seconds": time.perf_counter() - started, "decoder": media.decoder}
                | {key: getattr(receipt, key) for key in ("prompt_tokens", "cached_prompt_tokens")}
                | {"sampler": receipt.sampler, "stage_seconds": receipt.stage_seconds}
            )
        if ON_GPU:
            figures.append(
                {
                    "server_peak_gib": torch.cuda.max_memory_reserved() / GIB,
                    "free_gib": Card.current().free / GIB,
                }
            )
    return figures
