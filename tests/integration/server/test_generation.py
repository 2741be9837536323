"""Streaming, sampling and cancelling, on both engines."""

import asyncio

import psutil
import pytest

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


def test_an_answer_ends_before_a_stop_text(server):
    whole = server.client.generate(Query(COUNT, max_tokens=7)).text
    *pieces, answer = server.client.stream(Query(COUNT, max_tokens=500, stop=["zz", whole[3:6]]))
    assert "".join(pieces) == answer.text == whole[: whole.index(whole[3:6])]
    assert answer.finish_reason == "stop"
    assert answer.receipt.generated_tokens <= 7


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 0},
        {"logprobs": 3},
        {"logprobs": 0, "temperature": 2, "top_k": 1},
        {"logprobs": 0, "temperature": 2, "top_p": 0.001},
        {"logprobs": 0, "temperature": 2, "min_p": 1},
        {"logprobs": 0, "presence_penalty": -2, "repetition_penalty": 0.5},
    ],
)
def test_the_engines_agree_on_each_option(vllm_server, transformers_server, options):
    def scores(token):
        return {each.token_id: each.logprob for each in (token, *token.likeliest)}

    query = Query(COUNT, max_tokens=5, **options)
    ours, theirs = (each.client.generate(query) for each in (vllm_server, transformers_server))
    greedy = transformers_server.client.generate(Query(COUNT, max_tokens=5))
    penalised = "presence_penalty" in options
    assert ours.receipt.sampler == ("vllm" if penalised or query.logprobs else "triton")
    assert ours.text == theirs.text == "".join(token.text for token in ours.logprobs).lstrip()
    assert (ours.text == greedy.text) != penalised
    for one, other in zip(ours.logprobs, theirs.logprobs, strict=True):
        assert len(one.likeliest) == query.logprobs
        assert scores(one) == pytest.approx(scores(other), abs=0.01)


def test_leaving_a_stream_stops_the_engine(server):
    growth = server.watch()
    stream = server.client.stream(Query(COUNT, max_tokens=2000))
    next(stream)
    stream.close()
    eventually(lambda: growth("telecine_requests_total", status="CANCELLED") == 1)
    assert server.metric("telecine_requests_in_flight") == 0
    assert server.client.ask("Hello", max_tokens=2).text
    if server.client.info().engine == "vllm":
        eventually(lambda: server.metric("vllm:num_requests_running") == 0, seconds=10)
        assert growth("vllm:generation_tokens_total") < 50
    else:
        # This engine has no metrics of its own. If it were still writing, it would use a core.
        assert psutil.Process(server.process.pid).cpu_percent(interval=0.5) < 15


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
