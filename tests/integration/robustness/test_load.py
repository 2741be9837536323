"""Limits, deadlines, slow readers, and taking turns."""

import asyncio
import time
from contextlib import AsyncExitStack

import grpc
import pytest

from telecine import AsyncClient, Client, Image, Message, Query, RequestError, Video
from telecine_proto import pb, rpc
from telecine_server.config import SchedulerConfig
from tests.support.media import ball, clip
from tests.support.servers import eventually

ENDLESS = {"max_tokens": 30000}


def text_query(text="Hello", **options):
    return pb.Query(messages=[pb.Message(parts=[pb.Part(text=text)])], **options)


def idle(server):
    eventually(lambda: server.metric("telecine_requests_in_flight") == 0, seconds=20)


def test_a_deadline_ends_the_work(small_server):
    with Client(small_server.address, timeout=0.5) as client, pytest.raises(RequestError) as raised:
        client.generate(Query([Message("aaaa")], **ENDLESS))
    assert raised.value.code == "DEADLINE_EXCEEDED"
    idle(small_server)


def test_each_limit_is_refused_before_any_decoding(small_server, tmp_path):
    ball("red", size=(8193, 8193)).convert("1").save(tmp_path / "huge.png")
    growth = small_server.watch()
    for parts, cause in [
        ([Image(tmp_path / "huge.png")], "more than 67108864 pixels"),
        ([Video(clip(tmp_path / "wide.mp4", 1, size=(8200, 16)))], "over 8192"),
        ([Video(clip(tmp_path / "clip.mp4"), 4097)], "from 1 to 4096"),
        (["a"] * 1025, "the limit is 1024"),
        (["word " * 800_000], "too long: it has over"),
    ]:
        with pytest.raises(RequestError, match=cause) as raised:
            small_server.client.ask(*parts)
        assert raised.value.code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
    assert growth("telecine_decodes_total") == 0


def test_8k_frames_and_4096_frames_are_within_the_limits(small_server, tmp_path):
    quick = {"options": {"preset": "ultrafast"}}
    large = Video(clip(tmp_path / "8k.mp4", 1, size=(7680, 4320), **quick))
    assert small_server.client.ask(large, "?", max_tokens=1).receipt.media[0].plan.width == 7680
    long = Video(clip(tmp_path / "long.mp4", 4096, size=(32, 32), **quick), 4096)
    assert len(small_server.client.plan(long).frame_indices) == 4096


async def test_a_full_queue_refuses_its_filler_and_still_takes_a_newcomer(small_server):
    async with AsyncExitStack() as stack:
        filler, newcomer = [
            await stack.enter_async_context(AsyncClient(small_server.address)) for _ in range(2)
        ]
        streams = SchedulerConfig.max_accepted_requests // SchedulerConfig.max_requests_per_stream
        batches = [stack.enter_context(filler.batch()) for _ in range(streams)]
        query = Query([Message("aaaa")], **ENDLESS)
        held = [
            asyncio.create_task(ask(query))
            for ask in batches * SchedulerConfig.max_requests_per_stream
        ]
        stack.push_async_callback(asyncio.gather, *held, return_exceptions=True)
        stack.callback(lambda: [task.cancel() for task in held])

        def holds(count):
            return asyncio.to_thread(
                eventually, lambda: small_server.metric("telecine_requests_in_flight") == count
            )

        await holds(SchedulerConfig.max_accepted_requests)
        with pytest.raises(RequestError, match="already holds 4096") as raised:
            await filler.generate(query)
        assert raised.value.code == "RESOURCE_EXHAUSTED"
        held.append(asyncio.create_task(newcomer.generate(query)))
        await holds(SchedulerConfig.max_accepted_requests + 1)
    idle(small_server)


async def test_one_clients_long_run_does_not_starve_anothers_question(small_server, tmp_path):
    paths = [clip(tmp_path / f"{seed}.mp4", 16, seed=seed) for seed in (101, 102)]
    queries = [
        Query([Message([Video(paths[0], 8, max_pixels=1000 + 50 * n), "aaaa"])], max_tokens=4)
        for n in range(300)
    ]
    async with AsyncClient(small_server.address) as one, AsyncClient(small_server.address) as other:
        await other.plan(Video(paths[1], 8))
        done = []

        async def long_run():
            async for result in one.evaluate(queries, 300):
                done.append(result)

        running = asyncio.create_task(long_run())
        await asyncio.to_thread(
            eventually, lambda: small_server.metric("telecine_requests_in_flight") > 200
        )
        before = len(done)
        await other.ask(Video(paths[1], 8), "?", max_tokens=1)
        overtook = len(done) - before
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    assert overtook < 30
    idle(small_server)


def test_a_reader_that_stops_holds_a_bounded_number_of_answers(small_server):
    """Each result is 100 kB, so a few fill what the connection will buffer."""
    growth, query = small_server.watch(), text_query(max_tokens=1)
    requests = (pb.EvaluateRequest(id=f"{n:100000}", query=query) for n in range(2000))
    with grpc.insecure_channel(small_server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = rpc.InferenceServiceStub(channel).Evaluate(requests)
        eventually(
            lambda: growth("telecine_requests_total") >= SchedulerConfig.max_requests_per_stream
        )
        time.sleep(1)
        assert growth("telecine_requests_total") < SchedulerConfig.max_requests_per_stream + 100
        assert small_server.client.ask("Hello", max_tokens=1).receipt
        call.cancel()


def test_a_stream_that_is_not_read_holds_no_place_in_the_engine(small_server):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    with grpc.insecure_channel(small_server.address, options) as channel:
        request = pb.GenerateRequest(query=text_query("aaaa", max_tokens=300))
        call = rpc.InferenceServiceStub(channel).Generate(request)
        next(call)
        idle(small_server)
        assert list(call)[-1].answer.receipt.generated_tokens == 300


def test_clients_can_come_and_go_beside_each_other(small_server, caplog):
    queries = [Query([Message("Hello")], max_tokens=2)] * 4
    for _ in range(30):
        with Client(small_server.address) as client:
            unfinished = client.evaluate(queries)
            assert next(unfinished).answer
        assert small_server.client.generate(queries[0]).receipt.generated_tokens
    assert not caplog.records
    with pytest.raises(RuntimeError, match="closed"):
        client.info()
