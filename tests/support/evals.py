"""Data sets, a scripted endpoint and short cuts for the tests of benchmarks."""

import io
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.servers import eventually


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The demo's clips in Video-MME's layout. Tests must not change it: `data` is a copy."""
    from telecine.demo.clips import write_dataset

    write_dataset(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture
def data(made, tmp_path):
    return shutil.copytree(made, tmp_path / "data")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def run_command(*arguments, ok=True):
    """Runs `telecine` in this process, which saves its imports, and checks how it ended."""
    from telecine.cli import main

    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["telecine", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    status = ended.value.code
    if isinstance(status, str):
        print(status, file=err)
    assert bool(status) != ok, err.getvalue()
    return SimpleNamespace(
        stdout=out.getvalue(), stderr=err.getvalue(), returncode=int(bool(status))
    )


@pytest.fixture(scope="session")
def cli():
    return run_command


def register(monkeypatch, benchmark):
    """Adds a benchmark class to the registry for one test."""
    from telecine.evals.registry import BENCHMARKS, Registration

    monkeypatch.setitem(sys.modules, "test_benchmark", SimpleNamespace(Benchmark=benchmark))
    registration = Registration(benchmark.__name__, "test_benchmark:Benchmark")
    monkeypatch.setitem(BENCHMARKS, benchmark.name, registration)


def records(run):
    return [json.loads(line) for line in (run / "answers.jsonl").read_text().splitlines()]


def forget_inputs(run):
    """Leaves a run as the releases that recorded no inputs wrote it."""
    new = "inputs", "changed", "is_copy", "request_id"
    lines = [json.dumps({k: v for k, v in each.items() if k not in new}) for each in records(run)]
    (run / "answers.jsonl").write_text("".join(f"{line}\n" for line in lines))
    (run / "hashes.jsonl").unlink()


def results(run):
    return {path.name: json.loads(path.read_text()) for path in run.glob("results.*.json")}


@contextmanager
def part_way(arguments, run, answers):
    """Yields the running command once it has recorded that many answers."""
    journal, program = run / "answers.jsonl", [sys.executable, "-m", "telecine"]
    with subprocess.Popen([*program, *map(str, arguments)], stderr=subprocess.PIPE) as client:
        try:
            eventually(lambda: journal.exists() and journal.read_text().count("\n") >= answers)
            yield client
        finally:
            client.kill()


def prompts(run):
    return {record["id"]: record["prompt"] for record in records(run)}


def load(run, name="summary.json"):
    return json.loads((run / name).read_text())


def figures(run, by="overall"):
    rows = (row for row in load(run)["estimates"] if row["by"] == by)
    return {(row["condition"], row["measure"], row["label"]): row["value"] for row in rows}


@contextmanager
def http_server(respond):
    """On loopback. `respond(request)` gives the status, the body and the headers."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(
                path=self.path, headers=self.headers, body=sent and json.loads(sent)
            )
            request.time = time.monotonic()
            seen.append(request)
            status, body, headers = respond(request)
            if not isinstance(body, bytes):
                body, headers = json.dumps(body).encode(), {"Content-Type": JSON, **headers}
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_POST = do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", seen=seen)
        finally:
            server.shutdown()


JSON = "application/json"


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


@contextmanager
def endpoint(reply, models=("scripted",), owner="someone"):
    """An OpenAI-compatible server whose answers a test decides, as no real model's can be.

    `reply(text of the last message)` gives a text, a choice's fields, or a whole HTTP response.
    The client's own trial question is answered here, and is not among those `asked`.
    """
    from telecine.evals.backends.endpoint import TRIAL_QUESTION

    asked = []

    def respond(request):
        if request.path == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": owner} for name in models]}, {}
        if request.path != "/v1/chat/completions":
            return 404, {"error": {"message": "no such route"}}, {}
        text = text_of(request.body["messages"][-1])
        if text == TRIAL_QUESTION:
            said = "OK"
        else:
            asked.append(request)
            said = reply(text)
        if isinstance(said, tuple):
            return said
        choice = {"message": {"content": said}} if isinstance(said, str) else said
        usage = {"prompt_tokens": 10, "completion_tokens": 1}
        return 200, {"model": "scripted-0613", "choices": [choice], "usage": usage}, {}

    with http_server(respond) as server:
        yield SimpleNamespace(url=f"{server.url}/v1", asked=asked, seen=server.seen)


@contextmanager
def hub(name, folder):
    """The routes by which the hub's client downloads one data set."""
    commit = "c" * 40
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    oids = {path: f"{number:040}" for number, path in enumerate(files)}

    def respond(request):
        path = request.path.partition("?")[0]
        if path.startswith(f"/api/datasets/{name}/tree/"):
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": oids[path]}
                for path, content in files.items()
            ]
            return 200, entries, {}
        if path.startswith(f"/api/datasets/{name}"):
            siblings = [{"rfilename": path} for path in files]
            return 200, {"id": name, "sha": commit, "siblings": siblings}, {}
        if (file := path.removeprefix(f"/datasets/{name}/resolve/{commit}/")) in files:
            return 200, files[file], {"ETag": f'"{oids[file]}"', "X-Repo-Commit": commit}
        return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}

    with http_server(respond) as server:
        yield server
