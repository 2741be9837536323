"""`telecine serve`, asked through the client or by `telecine eval video-mme`."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import psutil

from benchmarks.versus.work import QUESTIONS_AT_ONCE, Job, Outcome, Reply, Setup
from telecine import Answer, Client, Image, Message, Video
from telecine.demo.local_server import LocalServer, local_server
from telecine.evals.generation import Generation
from telecine.evals.multiple_choice.scoring import WITH, WITHOUT
from telecine.evals.store import Run
from telecine.evals.throughput import measure

# Farthest first. A file's later questions find in memory what its first one put there.
_SOURCES = {"miss": "nowhere", "disk": "disk", "host": "memory", "device": "memory"}


class Telecine:
    def __init__(self, setup: Setup, server: LocalServer) -> None:
        self.setup, self.address = setup, server.address
        self._process = psutil.Process(server.process.pid)
        with Client(self.address) as client:
            self.settings: dict[str, object] = asdict(client.info())

    def answer(self, job: Job) -> Outcome:
        queries = [
            Generation(job.max_tokens).query(
                text, [Message([Video(file, job.frames) if job.frames else Image(file), text])]
            )
            for file, prompts in job.items
            for text in prompts
        ]
        with Client(self.address) as client:
            client.info()
            before, started = self._cpu_seconds(), time.perf_counter()
            results = list(client.evaluate(queries, QUESTIONS_AT_ONCE))
            seconds = time.perf_counter() - started
        results.sort(key=lambda result: result.index)
        if error := next(filter(None, (result.error for result in results)), None):
            raise error
        outcome = _outcome(seconds, [result.answer for result in results if result.answer])
        spent = {part: total - before[part] for part, total in self._cpu_seconds().items()}
        return replace(outcome, details=outcome.details | spent)

    def _cpu_seconds(self) -> dict[str, float]:
        """The server's own include the pixels and the tower."""
        spent = defaultdict(float, server_cpu_seconds=sum(self._process.cpu_times()[:2]))
        for child in self._process.children(recursive=True):
            part = "decoders" if "telecine_media.workers.main" in child.cmdline() else "engine"
            spent[f"{part}_cpu_seconds"] += sum(child.cpu_times()[:2])
        return spent

    def evaluate(self, job: Job, subtitles: str) -> Outcome:
        """The time is the run's own: Python's start-up and the report would dilute a ratio."""
        out = job.folder / ".run"
        command = [sys.executable, "-m", "telecine", "eval", "video-mme", str(job.folder)]
        command += "--out", str(out), "--server", self.address, "--subtitles", subtitles
        command += "--frames", str(job.frames), "--max-tokens", str(job.max_tokens)
        started = time.perf_counter()
        with self.setup.log.open("a") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True)
        details = {"whole_command_seconds": time.perf_counter() - started}
        run = Run(out)
        answers = {key: answer for key in sorted(run.latest) if (answer := run.answer(key))}
        outcome = _outcome(measure(run.history, run.attempts).seconds, list(answers.values()))
        replies = {WITH: [], WITHOUT: []}
        for key, reply in zip(answers, outcome.replies, strict=True):
            replies[key.partition("/")[0]].append(reply)
        for condition, some in replies.items():
            details[f"prompt_tokens_{condition}"] = sum(reply.prompt_tokens for reply in some)
        return replace(outcome, replies=replies[WITHOUT], details=outcome.details | details)


@contextmanager
def start(setup: Setup) -> Iterator[Telecine]:
    options = "--dtype", setup.dtype
    if setup.max_model_len:
        options += "--max-model-len", str(setup.max_model_len)
    options += "--cache-dir", str(setup.workspace / "cache"), "--media-root", str(setup.workspace)
    with local_server(setup.model, *options) as server:
        yield Telecine(setup, server)


def _outcome(seconds: float, answers: Sequence[Answer]) -> Outcome:
    replies, tiers, stages = [], dict[str, set[str]](), dict[str, float]()
    for answer in answers:
        receipt, (media,) = answer.receipt, answer.receipt.media
        frames = media.plan and list(media.plan.frame_indices)
        counts = receipt.prompt_tokens, receipt.generated_tokens
        replies.append(Reply(answer.text, *counts, frames, receipt.cached_prompt_tokens))
        tiers.setdefault(media.media_id, set()).add(media.visual_cache)
        for stage, spent in receipt.stage_seconds.items():
            stages[f"{stage}_seconds"] = stages.get(f"{stage}_seconds", 0) + spent
    farthest = (min(seen, key=list(_SOURCES).index) for seen in tiers.values())
    return Outcome(seconds, replies, frozenset(_SOURCES[tier] for tier in farthest), stages)
