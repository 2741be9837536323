"""Every question ends with an answer or an error, whatever goes wrong at whichever await."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from itertools import count

import pytest

from telecine import Answer, FramePlan, MediaReceipt, Receipt, RequestError, ServerInfo, Video
from telecine._transport.replicas import ReplicaSet
from telecine._transport.router import Router
from telecine.evals.backends.connection import Connection
from telecine.evals.backends.local_frames import Frames, LocalFrames
from telecine.evals.multiple_choice.options import Options
from telecine.evals.previews import save_previews
from telecine.evals.store import Run
from telecine.evals.tasks.video_mme.benchmark import VideoMME
from tests.support.evals import endpoint, load
from tests.support.questions import write_questions

INFO = ServerInfo("1", "model", "digest", "engine", "cpu", "float32", "float32", 1024, [])
PLAN = FramePlan([0], [1.0], 1, 2.0, 2, 2)
QUESTIONS = 8  # Two videos, two questions on each, and two conditions.


class Faults:
    """Counts each time that a task resumes from an await, and strikes at one of them."""

    def __init__(self, kind, at, seed):
        self.kind, self.at, self.random = kind, at, random.Random(seed)
        self.steps, self.replicas, self.has_struck = count(), [], False

    async def pause(self):
        for _ in range(self.random.randint(1, 3)):
            await asyncio.sleep(0)

    def error(self, coroutine):
        """The error to raise in a coroutine that is about to resume, if any."""
        # The router's own awaits are tested with the router.
        if self.kind != "lost replica" and coroutine.__qualname__.startswith("Router."):
            return None
        if next(self.steps) != self.at:
            return None
        self.has_struck = True
        if self.kind == "lost replica":
            busiest = max(self.replicas, key=lambda replica: replica.calls)
            busiest.is_up = False
            return None
        return asyncio.CancelledError() if self.kind == "cancel" else ValueError("planted")


class Watched(Coroutine):
    def __init__(self, coroutine, faults):
        self.coroutine, self.faults, self.has_begun = coroutine, faults, False

    def send(self, value):
        error = self.faults.error(self.coroutine) if self.has_begun else None
        self.has_begun = True
        return self.coroutine.throw(error) if error else self.coroutine.send(value)

    def throw(self, *error):
        return self.coroutine.throw(*error)

    def __await__(self):
        raise NotImplementedError


class Inline(ThreadPoolExecutor):
    """Takes threads out of the order of events, so that a seed repeats."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


class Replica(LocalFrames):
    """A model that is always right. Its questions share their frames, as an endpoint's do."""

    def __init__(self, address, faults):
        super().__init__(1)
        self.address, self.faults, self.is_up, self.calls = address, faults, True, 0

    async def _read(self, video):
        await self.faults.pause()
        return Frames(PLAN, [])

    async def _call(self):
        self.calls += 1
        await self.faults.pause()
        self.calls -= 1
        if not self.is_up:
            raise RequestError("UNAVAILABLE", f"{self.address} is down")

    async def info(self):
        return INFO

    async def plan(self, video):
        await self._call()
        return (await self.read(video)).plan

    async def preview(self, source, indices, max_side):
        await self._call()
        return [b"jpeg"]

    @contextmanager
    def batch(self):
        async def answer(query):
            [video] = [part for part in query.messages[0].parts if isinstance(part, Video)]
            media = MediaReceipt("", (await self.read(video)).plan, 0, "", "")
            await self._call()
            return Answer("A", "stop", {}, Receipt(1, 0, 1, [media], {}, "", []))

        yield answer


@pytest.fixture
def benchmark(tmp_path):
    videos = [tmp_path / f"{n}.mp4" for n in range(2)]
    for video in videos:
        video.write_text(video.name)
        video.with_suffix(".srt").write_text("1\n00:00:00,000 --> 00:00:02,000\nHello.\n")
    return VideoMME(write_questions(tmp_path / "q.csv", videos, 2), Options(subtitles="both"))


async def attempt(benchmark, out, faults):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(Inline())
    servers = {name: Replica(name, faults) for name in ("a:1", "b:1")}
    faults.replicas = list(servers.values())
    replicas = ReplicaSet(list(servers), lambda name, seed: servers[name], 0, allow_rejoin=False)
    await replicas.ready()
    connection = Connection(benchmark.target, Router(replicas, None), INFO, AsyncExitStack())
    loop.set_task_factory(lambda loop, work, **_: asyncio.Task(Watched(work, faults), loop=loop))
    try:
        async with asyncio.timeout(60):
            with connection.open_run(out, {}) as folder:
                groups = await benchmark.groups(connection, folder)
                await connection.run(groups, folder, "questions")
                await save_previews(connection.router, groups, folder, 1)
    finally:
        loop.set_task_factory(None)


@pytest.mark.parametrize("kind", ["cancel", "lost replica", "exception"])
def test_a_fault_at_any_await_loses_no_question(benchmark, tmp_path, kind):
    for at in count():
        out, faults = tmp_path / f"run-{at}", Faults(kind, at, seed=at % 3)
        asyncio.run(attempt(benchmark, out, faults))
        if not faults.has_struck:
            break
        run = Run(out)
        assert len(run.history) == len(run.latest) == QUESTIONS, at
        assert all(bool(each.answer) != bool(each.error) for each in run.history), at
        assert not (kind == "lost replica" and run.failures), at
        if run.failures:
            asyncio.run(attempt(benchmark, out, Faults(kind, None, seed=0)))
            answers = Counter(each.id for each in Run(out).history if each.answer)
            assert answers == dict.fromkeys(run.latest, 1), at
    assert at > 3 * QUESTIONS


@pytest.mark.parametrize("lost", ["without_subtitles/002/002-1", "rotated_2/without_subtitles/002"])
def test_a_question_with_no_record_is_named_in_the_report(cli, made, run, lost):
    with endpoint(lambda text: "A") as served:
        command = "eval", "video-mme", made, "--out", run, "--server", served.url
        cli(*command, "--blind", "--rotations")
        journal = run / "answers.jsonl"
        lines = journal.read_text().splitlines(keepends=True)
        lines.remove(next(line for line in lines if line.startswith(f'{{"id":"{lost}')))
        journal.write_text("".join(lines))
        report = cli("report", run).stdout
        assert re.match(f"1 questions failed.*\n1 such as {lost}.*no answer was recorded", report)
        assert len(load(run)["failures"]) == 1
        assert "no answer was recorded" in cli("compare", run, run).stdout
        assert "failed" not in cli(*command, "--blind", "--rotations").stdout
