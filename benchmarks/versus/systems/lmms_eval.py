"""lmms-eval, run by the interpreter of an environment that has it."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.versus.systems.process import PeerFailed, peer_process
from benchmarks.versus.work import Job, Outcome, Reply, Setup

_WORKER = Path(__file__).with_name("lmms_eval_worker.py")


class LmmsEval:
    def __init__(self, worker: "subprocess.Popen[str]", log: Path) -> None:
        self._worker, self._log = worker, log
        self.settings: dict[str, object] = self._read()

    def answer(self, job: Job) -> Outcome:
        questions = [
            {"video": str(file), "prompt": text} for file, prompts in job.items for text in prompts
        ]
        request = {"questions": questions, "frames": job.frames, "max_tokens": job.max_tokens}
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        result = self._read()
        return Outcome(result["seconds"], [Reply(**reply) for reply in result["replies"]])

    def _read(self) -> Any:
        assert self._worker.stdout
        if not (line := self._worker.stdout.readline()):
            raise PeerFailed(f"lmms-eval stopped: see {self._log}")
        return json.loads(line)


@contextmanager
def start(setup: Setup) -> Iterator[LmmsEval]:
    command = [str(setup.lmms_eval_python), "-P", str(_WORKER), setup.model, str(setup.workspace)]
    env = {"HF_DATASETS_CACHE": str(setup.workspace / "datasets"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with peer_process(command, env, setup.log, **pipes) as worker:
        yield LmmsEval(worker, setup.log)
