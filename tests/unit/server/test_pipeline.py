"""What a request holds and gives back, on a scripted model and engine."""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch

from telecine_media.frame_sampling import FrameSampling
from telecine_media.turns import CALLER
from telecine_server import assembly
from telecine_server.core import Delta, ImagePart, MediaPath, Message, Request, VideoPart
from telecine_server.encode.base import Encoder, EncoderOutput
from telecine_server.encode.provider import EmbeddingProvider
from telecine_server.errors import InvalidRequest, OverLimit
from tests.support.media import ball, clip
from tests.support.scripted import (
    CONTEXT,
    TOKENS_PER_FRAME,
    ScriptedEngine,
    ScriptedPlanner,
    metrics_page,
    scripted_components,
    scripted_config,
    tokenizer,
    watch_metrics,
)

ONE_AT_A_TIME = {"max_running_requests": 1, "max_concurrent_decodes": 1, "host_memory_share": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    clip(folder / "clip.mp4", 40, size=(64, 48))
    ball("red", size=(64, 48)).save(folder / "ball.png")
    return folder


@pytest.fixture
def engine():
    return ScriptedEngine(lambda prompt: "Blue sky")


@pytest.fixture
def start(root, tmp_path, engine):
    @asynccontextmanager
    async def start(planner=ScriptedPlanner, **limits):
        config = scripted_config(tmp_path, limits, media_roots=[root])
        async with scripted_components(config, engine, planner) as components:
            yield components.pipeline

    return start


def video(frames=None, **sampling):
    return VideoPart(MediaPath("clip.mp4"), FrameSampling(frames, **sampling))


def ask(*parts, **options):
    return Request([Message("user", parts)], **options)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def in_flight():
    return metrics_page().total("telecine_requests_in_flight")


async def test_the_prompt_has_each_item_in_its_place(start, engine):
    async with start() as pipeline:
        result = await pipeline.generate(ask("a", ImagePart(MediaPath("ball.png")), "b", video(2)))
    image, frame = "<|image|>" * TOKENS_PER_FRAME, "<|video|>" * TOKENS_PER_FRAME
    assert engine.prompts == [
        f"<|turn|>user: a{image}b[0]{frame}[39]{frame}<|end|><|turn|>assistant:"
    ]
    (request,) = engine.requests
    for item, text in zip(request.mm_items, [image, frame * 2], strict=True):
        assert tokenizer().decode([request.token_ids[at] for at in item.positions]) == text
    assert (result.text, result.finish_reason) == ("Blue sky", "stop")
    assert [each.decoder for each in result.receipt.media] == ["pillow", "pyav"]
    assert result.receipt.prompt_tokens == len(request.token_ids)


async def test_concurrent_questions_share_one_decode(start):
    growth = watch_metrics()
    async with start() as pipeline:
        results = await asyncio.gather(*(pipeline.generate(ask(video(), q)) for q in "abcdef"))
    sources = sorted(result.receipt.media[0].visual_cache for result in results)
    assert sources == ["device"] * 5 + ["miss"]
    assert growth("telecine_decodes_total") == 1


async def test_a_stream_gives_the_text_and_then_the_result(start):
    async with start() as pipeline:
        *deltas, result = [each async for each in pipeline.stream(ask("?", stop=[" s"]))]
    assert deltas == [Delta(letter) for letter in "Blue"]
    assert (result.text, result.finish_reason) == ("Blue", "stop")


async def test_a_prompt_that_cannot_fit_is_refused_before_decoding_with_advice_that_fits(start):
    growth, text = watch_metrics(), "a" * (CONTEXT - 150)
    async with start() as pipeline:
        with pytest.raises(InvalidRequest, match=r"too long.*It would fit with 14 frames"):
            await pipeline.generate(ask(video(40), text))
        assert growth("telecine_frames_decoded_total") == 0
        result = await pipeline.generate(ask(video(14), text))
    assert result.text == "Blue sky"


async def test_an_answer_stops_where_the_context_ends(start):
    async with start() as pipeline:
        result = await pipeline.generate(ask("a" * (CONTEXT - 22)))
    assert (result.text, result.finish_reason) == ("Blu", "length")
    assert result.receipt.prompt_tokens + result.receipt.generated_tokens == CONTEXT


def changing_layouts(monkeypatch, change):
    """Has the provider change each layout after the cache, as pruning does."""
    original = EmbeddingProvider.pin

    @asynccontextmanager
    async def pin(self, *arguments):
        async with original(self, *arguments) as media:
            yield media._replace(layout=change(media.layout))

    monkeypatch.setattr(EmbeddingProvider, "pin", pin)


async def test_the_prompt_is_built_from_the_layout_as_encoded(start, engine, monkeypatch):
    shorter = {"text": "[39]<|video|><|video|>", "token_counts": {"video": 2}}
    changing_layouts(monkeypatch, lambda layout: replace(layout, **shorter))
    async with start() as pipeline:
        result = await pipeline.generate(ask(video(2), "Why?"))
    assert engine.prompts == ["<|turn|>user: [39]<|video|><|video|>Why?<|end|><|turn|>assistant:"]
    assert engine.requests[0].mm_items[0].positions.tolist() == [11, 12]
    assert result.receipt.prompt_tokens == 29


async def test_a_layout_may_not_outgrow_its_plan(start, engine, monkeypatch):
    changing_layouts(monkeypatch, lambda layout: replace(layout, text=layout.text + "more"))
    async with start() as pipeline:
        with pytest.raises(RuntimeError, match="planned at most"):
            await pipeline.generate(ask(video(2)))
    assert not engine.requests


class PlannerWithAudio(ScriptedPlanner):
    def video_layout(self, index, indices, size):
        layout = super().video_layout(index, indices, size)
        text = "<|audio|><|video|><|video|>" * len(indices)
        counts = {"video": 2 * len(indices), "audio": len(indices)}
        return replace(layout, text=f"({text})", token_counts=counts)


class AudioEncoder(Encoder):
    calls = 0

    def cache_key(self, plan):
        return f"audio-{plan.file.id}"

    def nbytes(self, plan):
        return 4 * plan.layout.token_counts["audio"]

    async def encode(self, plan, reader, stopwatch):
        self.calls += 1
        return EncoderOutput(torch.ones(plan.layout.token_counts["audio"], 1), "")


async def test_a_video_may_have_several_kinds_of_token(start, engine, monkeypatch):
    audio, visual = AudioEncoder(), assembly.make_encoders
    monkeypatch.setattr(assembly, "make_encoders", lambda *given: visual(*given) | {"audio": audio})
    async with start(PlannerWithAudio) as pipeline:
        results = [await pipeline.generate(ask(video(2), question)) for question in "ab"]
    frames, sound = engine.requests[0].mm_items
    assert (frames.modality, frames.positions.tolist()) == ("video", [9, 10, 12, 13])
    assert (sound.modality, sound.positions.tolist()) == ("audio", [8, 11])
    assert (len(frames.data), sound.data.tolist()) == (2, [[1], [1]])
    assert [each.receipt.media[0].visual_cache for each in results] == ["miss", "device"]
    assert (audio.calls, results[0].receipt.media[0].visual_tokens) == (1, 4)


async def test_a_full_queue_refuses_its_filler_and_still_takes_a_newcomer(start, engine):
    async def ask_as(caller):
        CALLER.set(caller)
        return await pipeline.generate(ask("?"))

    engine.unpaused.clear()
    async with start(max_accepted_requests=3, spare_requests=1, max_running_requests=2) as pipeline:
        held = [asyncio.create_task(ask_as("filler")) for _ in range(3)]
        await until(lambda: engine.running == 2)
        with pytest.raises(OverLimit, match="already holds 3"):
            await ask_as("filler")
        held.append(asyncio.create_task(ask_as("newcomer")))
        await until(lambda: in_flight() == 4)
        with pytest.raises(OverLimit, match="already holds 4"):
            await ask_as("another")
        assert (engine.running, metrics_page().total("telecine_requests_queued")) == (2, 2)
        engine.unpaused.set()
        await asyncio.gather(*held)
        assert (await ask_as("filler")).text == "Blue sky"


async def test_one_callers_long_run_does_not_starve_anothers_question(start, engine):
    async def ask_as(caller):
        CALLER.set(caller)
        await pipeline.generate(ask(caller))

    async with start(**ONE_AT_A_TIME) as pipeline:
        await asyncio.gather(*map(ask_as, "x" * 50 + "y"))
    assert ["user: y" in prompt for prompt in engine.prompts].index(True) == 2


@pytest.mark.parametrize("gate", ["running", "host memory", "KV cache"])
async def test_each_gate_holds_a_second_request_back(start, engine, gate):
    limits = {"running": {"max_running_requests": 1}, "host memory": {"host_memory_share": 0}}
    engine.kv_cache_capacity = 1 if gate == "KV cache" else 100
    most_running = []
    engine.reply = lambda prompt: most_running.append(engine.running) or "A"
    engine.unpaused.clear()
    async with start(**limits.get(gate, {})) as pipeline:
        both = asyncio.gather(*(pipeline.generate(ask(video(frames))) for frames in (1, 2)))
        await until(lambda: engine.running)
        await asyncio.sleep(0.1)
        engine.unpaused.set()
        results = await both
    assert most_running == [1, 1]
    assert max(result.receipt.stage_seconds["wait"] for result in results) > 0.05


async def test_a_request_cancelled_at_any_point_gives_everything_back(start, engine):
    """With room for one request at each gate, anything left held would block the next for ever."""
    engine.kv_cache_capacity, rng, outcomes = 1, random.Random(0), set()
    async with start(**ONE_AT_A_TIME) as pipeline:
        await pipeline.generate(ask(video(2)))
        # The cached video's turns of the loop come first, and then a few that reach the decoders.
        for frames in [2] * 40 + [3, 4]:
            task = asyncio.create_task(pipeline.generate(ask(video(frames))))
            for _ in range(rng.randrange(30)):
                await asyncio.sleep(rng.choice([0, 0, 0.0002]))
            task.cancel()
            await asyncio.wait([task])
            outcomes.add(task.cancelled())
            assert (engine.running, in_flight()) == (0, 0)
        async with asyncio.timeout(30):
            assert (await pipeline.generate(ask(video(5)))).text == "Blue sky"
    assert True in outcomes


async def test_closing_a_stream_frees_the_engine(start, engine):
    engine.reply = lambda prompt: "a" * 5000
    async with start() as pipeline:
        stream = pipeline.stream(ask("?", max_tokens=5000))
        assert await anext(stream) == Delta("a")
        assert engine.running == 1
        await stream.aclose()
        assert (engine.running, in_flight()) == (0, 0)


async def test_a_failure_in_the_engine_gives_everything_back(start, engine):
    engine.kv_cache_capacity = 1
    async with start(**ONE_AT_A_TIME) as pipeline:
        engine.reply = lambda prompt: 1 / 0
        with pytest.raises(ZeroDivisionError):
            await pipeline.generate(ask(video(2)))
        engine.reply = lambda prompt: "B"
        async with asyncio.timeout(30):
            result = await pipeline.generate(ask(video(3), choices=["A", "B"]))
    assert result.text == "B"
    assert result.choice_probabilities["B"] > 0.99
