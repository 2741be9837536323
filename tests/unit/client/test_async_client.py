"""The asyncio client's event loops, cancels and cache salt."""

import asyncio

import pytest

from telecine import AsyncClient, Client, Credentials, Message, Query
from tests.support.scripted import scripted_server, scripted_server_thread


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_client_made_outside_a_loop_works_in_each_loop_that_uses_it(tmp_path):
    with scripted_server_thread(tmp_path) as server:
        client = AsyncClient(server.address)
        assert asyncio.run(client.info()).engine == "scripted"
        assert asyncio.run(client.ask("Hello")).text == "A"
        asyncio.run(client.close())


@pytest.mark.parametrize("count", [3, 300], ids=["a few", "more than a stream holds"])
async def test_cancelling_one_query_of_a_stream_frees_it_and_no_other(tmp_path, count):
    async with scripted_server(tmp_path) as server, AsyncClient(server.address) as client:
        engine = server.engine
        engine.unpaused.clear()
        with client.batch() as answer:
            queries = [Query([Message(f"query {n}.")]) for n in range(count)]
            tasks = [asyncio.ensure_future(answer(query)) for query in queries]
            await until(lambda: engine.running == min(count, 256))
            for task in tasks[1:-1]:
                task.cancel()
            await until(
                lambda: engine.running == 2 and f"query {count - 1}." in str(engine.prompts)
            )
            engine.unpaused.set()
            assert [(await task).text for task in (tasks[0], tasks[-1])] == ["A", "A"]
            assert (await answer(queries[1])).text == "A"


async def test_leaving_a_batch_cancels_its_queries(tmp_path):
    async with scripted_server(tmp_path) as server, AsyncClient(server.address) as client:
        server.engine.unpaused.clear()
        with client.batch() as answer:
            tasks = [asyncio.ensure_future(answer(Query([Message("?")]))) for _ in range(260)]
            await until(lambda: server.engine.running == 256)
        await asyncio.wait(tasks, timeout=30)
        assert all(task.cancelled() for task in tasks)
        await until(lambda: server.engine.running == 0)


def test_a_querys_salt_replaces_the_clients(tmp_path, monkeypatch):
    queries = [Query([Message("Hello")], cache_salt=salt) for salt in ("", "own")]
    with scripted_server_thread(tmp_path) as server:
        with Client(server.address) as client:
            client.generate(queries[0])
        monkeypatch.setenv("TELECINE_CACHE_SALT", "team")
        with Client(server.address) as client:
            for query in queries:
                client.generate(query)
                list(client.evaluate([query]))
    salts = [request.cache_salt for request in server.engine.requests]
    assert salts == ["", "team", "team", "own", "own"]
    assert "own" not in repr(queries[1])
    assert "team" not in repr(Credentials())
