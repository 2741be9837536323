"""What counts as an engine's progress, and what happens without any."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
import torch

from telecine_server.core import Message, Request
from telecine_server.engine import watchdog
from telecine_server.engine.heartbeat import Heartbeat
from telecine_server.errors import Unavailable
from tests.support.scripted import ScriptedEngine, scripted_components, scripted_config
from tests.support.servers import eventually

TIMEOUT = 0.1
HELLO = Request([Message("user", ["Hello"])])


class FaultyEngine(ScriptedEngine):
    """While `is_working`, it shows progress whenever it is looked at."""

    alive, answers_pings, is_working, looks = True, True, False, 0
    _progress = 0

    @property
    def progress(self):
        self.looks += 1
        self._progress += self.is_working
        return self._progress

    async def ping(self):
        if not self.answers_pings:
            await asyncio.Event().wait()


@pytest.fixture
def engine():
    return FaultyEngine()


@pytest.fixture
async def pipeline(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.002)
    config = scripted_config(tmp_path, {"max_running_requests": 2})
    async with scripted_components(config, engine) as components:
        yield components.pipeline


@pytest.fixture
async def lost(pipeline):
    task = asyncio.create_task(pipeline.watchdog.watch(TIMEOUT))
    yield task
    task.cancel()


async def outlast_the_timeout(engine, lost):
    enough = engine.looks + 3 * TIMEOUT / watchdog._POLL_SECONDS
    while engine.looks < enough:
        await asyncio.sleep(0.01)
        assert not lost.done()


async def test_a_stall_fails_running_waiting_and_later_requests(pipeline, engine, lost):
    engine.unpaused.clear()
    requests = (pipeline.generate(HELLO) for _ in range(5))
    errors = await asyncio.wait_for(asyncio.gather(*requests, return_exceptions=True), 30)
    assert await lost == "the scripted engine has made no progress for 0.1 s"
    assert {(type(error), str(error)) for error in errors} == {(Unavailable, await lost)}
    assert engine.running == 0


async def test_an_idle_engine_is_lost_only_when_it_ignores_pings(engine, lost):
    await outlast_the_timeout(engine, lost)
    engine.answers_pings = False
    assert "no progress" in await asyncio.wait_for(lost, 30)


async def test_clients_that_give_up_do_not_hide_a_stall(pipeline, engine, lost):
    engine.unpaused.clear()
    engine.answers_pings = False
    async with asyncio.timeout(30):
        while not lost.done():
            request = asyncio.create_task(pipeline.generate(HELLO))
            await asyncio.sleep(TIMEOUT / 5)
            request.cancel()
            await asyncio.gather(request, asyncio.sleep(TIMEOUT / 5), return_exceptions=True)
    assert "no progress" in lost.result()


async def test_a_long_prefill_is_waited_for(pipeline, engine, lost):
    engine.unpaused.clear()
    engine.is_working, engine.answers_pings = True, False
    request = asyncio.create_task(pipeline.generate(HELLO))
    await outlast_the_timeout(engine, lost)
    engine.unpaused.set()
    assert (await request).text == "A"


async def test_a_dead_engine_is_lost_at_once(pipeline, engine):
    engine.alive = False
    assert "has stopped" in await pipeline.watchdog.watch(3600)


def test_each_layer_beats():
    heartbeat, layers = Heartbeat.create(), [torch.nn.Linear(2, 2) for _ in range(3)]
    Heartbeat.open(heartbeat.address).beat_after_layers(torch.nn.ModuleList(layers))
    torch.nn.Sequential(*layers)(torch.ones(2))
    assert heartbeat.count == 3


def test_another_hosts_file_is_not_taken_for_the_heartbeat(tmp_path):
    name = Heartbeat.create().address.split()[0]
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.write(bytes(8))
        Heartbeat.open(f"{name} /proc/self/fd/{file.fileno()}").beat()
    assert (tmp_path / "file").read_bytes() == bytes(8)


WORKER = """
    import os, select, subprocess, sys, time
    from telecine_server.engine import heartbeat
    from telecine_server.engine.vllm import compile_watch

    def spin(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    def compile():
        while not select.select([sys.stdin], [], [], 0)[0]:
            pass

    compile_watch._POLL_SECONDS = 0.1
    compile_watch._BUSY_SECONDS = 0.001
    compile_watch._COMPILERS.add(("__main__", "compile"))
    beats = heartbeat.Heartbeat.open(sys.argv[1])
    compile_watch.beat_while_compiling(beats)
    spin(0.4)
    print(beats.count, flush=True)
    compile()
    input()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as compiler:
        print("started", flush=True)
        sys.stdin.read()
        compiler.kill()
"""


def test_compiling_is_progress_and_spinning_is_not():
    heartbeat = Heartbeat.create()
    command = [sys.executable, "-c", textwrap.dedent(WORKER), heartbeat.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"0\n"
        eventually(lambda: heartbeat.count >= 2)
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        worker.stdout.readline()
        before = heartbeat.count
        eventually(lambda: heartbeat.count >= before + 2)
        worker.stdin.close()
