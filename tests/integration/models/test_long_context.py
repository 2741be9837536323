"""Sharing a video's prefill, and fitting it in the context and the KV cache."""

import asyncio
import itertools
import re
from dataclasses import replace

import psutil
import pytest

from telecine import AsyncClient, Message, Query, RequestError, Video
from tests.support.media import clip
from tests.support.servers import eventually

_seeds = itertools.count(500)
SUBTITLES = "This video's subtitles are listed below:\n" + "And then it moved on.\n" * 6


def new_video(folder, frames):
    """On Qwen3, each pair of frames takes 30 tokens, and some 10 more for its time."""
    seed = next(_seeds)
    return Video(clip(folder / f"{seed}.mp4", frames, seed=seed), frames)


def questions(video):
    texts = [
        f"{lead}Question {n}" + ", and why" * 20 * n for lead in ("", SUBTITLES) for n in range(3)
    ]
    return [Query([Message([video, text])], choices=["A", "B"]) for text in texts]


def prefilled(answers):
    return sum(each.receipt.prompt_tokens - each.receipt.cached_prompt_tokens for each in answers)


def allowance(client, video, answers):
    """1.1 times the video's tokens, and each question's own."""
    shared = client.ask(video, "", max_tokens=1).receipt.prompt_tokens - len("assistant")
    return 1.1 * shared + sum(each.receipt.prompt_tokens - shared for each in answers)


@pytest.fixture(params=["hybrid_server", "cramped_server"])
def each_server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("at_once", [1, 6])
def test_six_questions_prefill_the_video_once(each_server, tmp_path, at_once):
    video, growth = new_video(tmp_path, 64), each_server.watch()
    answers = [each.answer for each in each_server.client.evaluate(questions(video), at_once)]
    computed = growth("vllm:prompt_tokens_total") - growth("vllm:prompt_tokens_cached_total")
    assert max(prefilled(answers), computed) <= allowance(each_server.client, video, answers)
    assert prefilled(answers) == pytest.approx(computed, abs=32)


def test_a_shared_prefill_gives_the_answer_of_a_whole_one(hybrid_server, tmp_path):
    """Questions of 17 lengths end at each place in a block, one token past its start included."""
    video, client = new_video(tmp_path, 30), hybrid_server.client
    for length in range(17):
        query = Query([Message([video, "?" * length])], choices=["A", "B"])
        first, again = client.generate(query), client.generate(query)
        assert again.receipt.prompt_tokens - again.receipt.cached_prompt_tokens <= 32
        assert again.choice_probabilities == pytest.approx(first.choice_probabilities, abs=0.02)


def test_videos_that_do_not_fit_together_take_turns(cramped_server, tmp_path):
    client, videos = cramped_server.client, [new_video(tmp_path, 64) for _ in range(3)]
    interleaved = [query for row in zip(*map(questions, videos), strict=True) for query in row]
    results = sorted(client.evaluate(interleaved), key=lambda result: result.index)
    for number, video in enumerate(videos):
        answers = [result.answer for result in results[number::3]]
        assert prefilled(answers) <= allowance(client, video, answers)


async def test_another_clients_query_goes_before_queued_prefills(cramped_server):
    children = psutil.Process(cramped_server.process.pid).children(recursive=True)
    engine, answered = next(child for child in children if "EngineCor" in child.name()), []

    async def ask(client, text):
        await client.ask(text, max_tokens=1)
        answered.append(text)

    def in_engine():
        page = cramped_server.metrics()
        return page.total("telecine_requests_in_flight") - page.total("telecine_requests_queued")

    address = cramped_server.address
    async with AsyncClient(address) as busy, AsyncClient(address) as other:
        long = [(busy, f"{number} " + "?!" * 130) for number in range(5)]
        asking = []
        engine.suspend()
        try:
            for client, text in *long, (other, "Short"):
                asking.append(asyncio.create_task(ask(client, text)))
                await asyncio.to_thread(eventually, lambda: in_engine() == len(asking))
        finally:
            engine.resume()
        await asyncio.gather(*asking)
    assert answered.index("Short") <= 2


def test_the_engine_maps_a_videos_tokens_and_is_sent_no_copy(cramped_server, tmp_path):
    def shared(process):
        with open(f"/proc/{process.pid}/maps") as maps:  # noqa: PTH123
            return {line.split()[4] for line in maps if "memfd:telecine-tokens" in line}

    children = psutil.Process(cramped_server.process.pid).children(recursive=True)
    before = set().union(*map(shared, children))
    list(cramped_server.client.evaluate(questions(new_video(tmp_path, 20)), 1))
    assert len(set().union(*map(shared, children)) - before) == 1


def test_leaving_during_the_prefill_harms_nothing(cramped_server, tmp_path):
    client = cramped_server.client
    queries = [query for _ in range(4) for query in questions(new_video(tmp_path, 40))[:2]]
    results = client.evaluate(queries)
    first = next(results)
    results.close()
    eventually(lambda: cramped_server.metric("telecine_requests_in_flight") == 0)
    again = {result.index: result.answer for result in client.evaluate(queries)}
    assert all(again.values())
    expected = pytest.approx(first.answer.choice_probabilities, abs=1e-4)
    assert again[first.index].choice_probabilities == expected


def test_a_refusal_comes_before_decoding_and_says_what_would_fit(cramped_server, tmp_path):
    video, client, growth = new_video(tmp_path, 200), cramped_server.client, cramped_server.watch()
    with pytest.raises(RequestError, match="too long") as refusal:
        client.ask(video, "What happens?")
    assert growth("telecine_decodes_total") == 0
    frames = int(re.search(r"(\d+) frames", str(refusal.value))[1])
    assert client.ask(replace(video, frames=frames), "What happens?", max_tokens=1).receipt
    with pytest.raises(RequestError, match="too long") as refusal:
        client.ask(replace(video, frames=frames + 4), "What happens?")
    pixels = int(re.search(r"max_pixels (\d+)", str(refusal.value))[1])
    smaller = replace(video, frames=frames + 4, max_pixels=pixels)
    assert client.ask(smaller, "What happens?", max_tokens=1).receipt
