"""The client and `eval` on several real gRPC servers, each with a cache of its own."""

import asyncio
import threading
from contextlib import ExitStack, aclosing

import pytest

from telecine import AsyncClient, Client, Message, Query, RequestError, Video
from tests.support.evals import load, records, results
from tests.support.media import clip
from tests.support.questions import write_questions
from tests.support.scripted import (
    ScriptedEngine,
    scripted_server,
    scripted_server_thread,
    watch_metrics,
)
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [clip(folder / f"{n}.mp4", 8 + n, seed=n) for n in range(12)]


@pytest.fixture
def evaluate(cli, videos, tmp_path):
    table = write_questions(tmp_path / "questions.csv", videos)

    def call(run, *servers, at_once=1, **expected):
        options = "--frames", 3, "--videos-at-once", at_once
        addresses = (f"--server={server.address}" for server in servers)
        return cli("eval", "video-mme", table, "--out", run, *addresses, *options, **expected)

    return call


def echo():
    """Each video's questions get different replies, since the prompt names the frames."""
    return ScriptedEngine(lambda prompt: f"{sum(prompt.encode())}")


@pytest.fixture
def servers(tmp_path):
    with ExitStack() as stack:
        yield [
            stack.enter_context(scripted_server_thread(tmp_path / name, echo())) for name in "ab"
        ]


def test_a_rerun_finds_each_video_where_it_went(servers, evaluate, tmp_path):
    growth = watch_metrics()
    evaluate(tmp_path / "first", *servers)
    evaluate(tmp_path / "again", *reversed(servers), at_once=12)
    assert load(tmp_path / "again")["throughput"]["cache_state"] == "warm"
    assert growth("telecine_decodes_total") == 12
    stored = [path.name for server in servers for path in (server.cache / "uploads-v1").iterdir()]
    assert len(stored) == len(set(stored)) == 12
    evaluate(tmp_path / "single", servers[0])
    assert (
        results(tmp_path / "first") == results(tmp_path / "again") == results(tmp_path / "single")
    )


def test_uploaded_files_can_be_asked_about_together(servers, videos):
    with Client([server.address for server in servers]) as client:
        uploaded = [Video(client.upload(video), 1) for video in videos]
        assert len(client.ask(*uploaded, "?", max_tokens=1).receipt.media) == 12


def test_servers_of_different_models_are_refused(evaluate, run, tmp_path):
    (tmp_path / "b/model").mkdir(parents=True)
    (tmp_path / "b/model/model.safetensors").write_bytes(b"other weights")
    with scripted_server_thread(tmp_path / "a") as a, scripted_server_thread(tmp_path / "b") as b:
        assert "differ in model_digest" in evaluate(run, a, b, ok=False).stderr
        assert not run.exists()
        with (
            Client([a.address, b.address]) as client,
            pytest.raises(RequestError, match="differ in model_digest"),
        ):
            client.ask("Hello")


def test_a_dead_servers_work_moves_without_waiting_for_it(evaluate, run, tmp_path):
    with scripted_server_thread(tmp_path / "a", echo()) as survivor, ExitStack() as life:
        victim = life.enter_context(scripted_server_thread(tmp_path / "b", echo()))
        victim.engine.unpaused.clear()

        def kill_in_mid_answer():
            with life:
                eventually(lambda: victim.engine.running)

        (killer := threading.Thread(target=kill_in_mid_answer)).start()
        evaluate(run, survivor, victim)
        killer.join()
        evaluate(tmp_path / "single", survivor)
    assert victim.engine.requests
    assert [record["replica"] for record in records(run)] == [survivor.address] * 36
    assert results(run) == results(tmp_path / "single")


async def test_evaluate_fails_over_and_closing_it_frees_the_servers(tmp_path):
    async def until(condition):
        await asyncio.to_thread(eventually, condition, 10)

    async def collect(results):
        return [result async for result in results]

    queries = [Query([Message(f"{n}?")]) for n in range(8)]
    async with scripted_server(tmp_path / "a") as survivor:
        async with scripted_server(tmp_path / "b") as victim:
            client = AsyncClient([survivor.address, victim.address])
            victim.engine.unpaused.clear()
            async with aclosing(client.evaluate(queries)) as abandoned:
                await anext(abandoned)
                await until(lambda: victim.engine.running == 4)
            await until(lambda: not victim.engine.running)

            answers = asyncio.create_task(collect(client.evaluate(queries)))
            await until(lambda: victim.engine.running == 4)
        async with client:
            texts = {result.index: result.answer.text for result in await answers}
    assert texts == dict.fromkeys(range(8), "A")
