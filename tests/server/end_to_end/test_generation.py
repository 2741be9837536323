"""Streaming, sampling and cancelling, on both engines."""

import asyncio

from telecine import AsyncClient, Message, Query, Video
from tests.support.media import clip
from tests.support.servers import eventually

COUNT = [Message("Count from 1 to 500: 1, 2, 3,")]


def test_text_arrives_in_pieces_that_make_up_the_answer(server):
    *pieces, answer = server.client.stream(Query(COUNT, max_tokens=10))
    assert len(pieces) > 1
    assert "".join(pieces) == answer.text
    assert (answer.finish_reason, answer.receipt.generated_tokens) == ("length", 10)


def test_the_model_can_end_its_turn(server):
    answer = server.client.ask("What is the capital of France? Answer in one word.")
    assert answer.finish_reason == "stop"
    assert "Paris" in answer.text
    assert "<" not in answer.text


def test_a_seed_repeats_a_sample(server):
    def sample(seed):
        return server.client.generate(Query(COUNT, max_tokens=6, temperature=2, seed=seed)).text

    assert sample(1) == sample(1) != sample(2)


def test_leaving_a_stream_stops_the_engine(server):
    growth = server.watch()
    stream = server.client.stream(Query(COUNT, max_tokens=2000))
    next(stream)
    stream.close()
    eventually(lambda: growth("telecine_requests_total", status="CANCELLED") == 1)
    assert server.metric("telecine_requests_in_flight") == 0
    assert server.client.ask("Hello", max_tokens=2).text
    eventually(lambda: server.metric("vllm:num_requests_running") == 0, seconds=10)
    assert growth("vllm:generation_tokens_total") < 50


async def test_cancelling_an_evaluation_stops_the_encoding(transformers_server, tmp_path):
    server, video = transformers_server, Video(clip(tmp_path / "clip.mp4", 100, seed=21), 100)
    growth = server.watch()
    async with AsyncClient(server.address) as client:
        results = client.evaluate([Query([Message([video, f"{n}?"])]) for n in range(3)])
        first = asyncio.create_task(anext(results))
        await asyncio.to_thread(
            eventually, lambda: growth("telecine_stage_seconds_total", stage="encode")
        )
        assert server.metric("telecine_requests_queued") == 3
        first.cancel()
        await asyncio.to_thread(
            eventually, lambda: growth("telecine_requests_total", status="CANCELLED") == 3
        )
        assert server.metric("telecine_requests_in_flight") == 0
        assert server.metric("telecine_requests_queued") == 0
        await client.ask(Video(video.source, 1), "?", max_tokens=1)
    assert growth("telecine_encodes_total") == 1
