"""Many requests from several clients, over real gRPC to a scripted model and engine."""

import asyncio
import time
from contextlib import AsyncExitStack

import grpc
import pytest

from telecine import AsyncClient, Client, Message, Query, RequestError
from telecine_proto import pb, rpc
from tests.support.scripted import metrics_page, scripted_server_thread, watch_metrics
from tests.support.servers import eventually

PER_STREAM, ACCEPTED = 16, 32
LIMITS = {
    "max_requests_per_stream": PER_STREAM,
    "max_accepted_requests": ACCEPTED,
    "spare_requests": 1,
    "max_running_requests": 1,
}


@pytest.fixture
def scripted(tmp_path):
    with scripted_server_thread(tmp_path, scheduler=LIMITS) as server:
        yield server


def ask(text):
    return Query([Message(text)], max_tokens=1)


async def until_in_flight(count):
    def holds():
        return metrics_page().total("telecine_requests_in_flight") == count

    await asyncio.to_thread(eventually, holds)


async def test_a_full_queue_refuses_its_filler_and_serves_a_newcomer_early(scripted):
    """The server tells clients apart by their connections."""
    scripted.engine.unpaused.clear()
    async with AsyncExitStack() as stack:
        filler = await stack.enter_async_context(AsyncClient(scripted.address))
        newcomer = await stack.enter_async_context(AsyncClient(scripted.address))
        streams = [stack.enter_context(filler.batch()) for _ in range(ACCEPTED // PER_STREAM)]
        held = [asyncio.create_task(send(ask("filler"))) for send in streams * PER_STREAM]
        await until_in_flight(ACCEPTED)
        with pytest.raises(RequestError, match=f"already holds {ACCEPTED}") as raised:
            await filler.generate(ask("filler"))
        assert raised.value.code == "RESOURCE_EXHAUSTED"

        held.append(asyncio.create_task(newcomer.generate(ask("newcomer"))))
        await until_in_flight(ACCEPTED + 1)
        scripted.engine.unpaused.set()
        await asyncio.gather(*held)
    assert any("newcomer" in prompt for prompt in scripted.engine.prompts[:4])


def test_a_reader_that_stops_holds_a_bounded_number_of_answers(scripted):
    """Each result is 100 kB, so a few fill what the connection will buffer."""
    growth = watch_metrics()
    query = pb.Query(messages=[pb.Message(parts=[pb.Part(text="Hello")])], max_tokens=1)
    requests = (pb.EvaluateRequest(id=f"{n:100000}", query=query) for n in range(2000))
    with grpc.insecure_channel(scripted.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = rpc.InferenceServiceStub(channel).Evaluate(requests)
        eventually(lambda: growth("telecine_requests_total") >= PER_STREAM)
        time.sleep(1)
        assert growth("telecine_requests_total") < PER_STREAM + 100
        with Client(scripted.address) as other:
            assert other.generate(ask("Hello")).text == "A"
        call.cancel()


def test_clients_can_come_and_go_beside_each_other(scripted, caplog):
    with Client(scripted.address) as staying:
        for _ in range(30):
            with Client(scripted.address) as leaving:
                unfinished = leaving.evaluate([ask("Hello")] * 4)
                assert next(unfinished).answer
            assert staying.generate(ask("Hello")).text == "A"
    assert not caplog.records
    with pytest.raises(RuntimeError, match="closed"):
        leaving.info()
