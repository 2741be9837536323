"""Stopping, killing and restarting the server under a run."""

import asyncio
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from telecine import AsyncClient, Client, Message, Query, RequestError
from tests.support.evals import part_way, records, results
from tests.support.servers import assert_refused, serving, telecine
from tests.support.tiny_families import write_family


def command(server, data, run):
    options = "--frames", 3, "--subtitles", "both", "--max-tokens", 30, "--videos-at-once", 1
    return "eval", "video-mme", data, "--out", run, "--server", server.address, *options


@pytest.fixture(scope="module")
def undisturbed(small_server, made, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    assert telecine(*command(small_server, made, run)).returncode == 0
    assert len(results(run)) == 2
    return results(run)


def test_a_run_outlasts_a_killed_server_that_has_lost_its_files(
    small_model, made, undisturbed, tmp_path
):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    elsewhere.mkdir()
    with (
        serving(small_model, "transformers", tmp_path) as first,
        part_way(command(first, made, run), run, 2) as client,
    ):
        first.process.kill()
        assert len(records(run)) < 24
        with serving(small_model, "transformers", elsewhere, "--listen", first.address) as second:
            assert client.wait(120) == 0
            assert second.metric("telecine_uploaded_bytes_total") > 0
    assert len(records(run)) == len({record["id"] for record in records(run)}) == 24
    assert results(run) == undisturbed


@pytest.mark.full
def test_a_server_that_comes_back_with_another_model_is_not_used(small_model, tmp_path):
    other = write_family("internvl", tmp_path / "other", lambda model: model.lm_head.weight.mul_(2))
    query = Query([Message("Hello")], max_tokens=1)
    with (
        serving(small_model, "transformers", tmp_path) as first,
        Client(first.address, reconnect_seconds=120) as patient,
        Client(first.address, reconnect_seconds=0.1) as hasty,
        ThreadPoolExecutor() as threads,
    ):
        assert patient.generate(query).text == hasty.generate(query).text
        first.process.kill()
        first.process.wait()
        with pytest.raises(RequestError, match=r"did not come back within 0\.1 s"):
            hasty.generate(query)
        waiting = threads.submit(patient.generate, query)
        with (
            serving(other, "transformers", tmp_path, "--listen", first.address),
            pytest.raises(RequestError, match="another model_digest"),
        ):
            waiting.result()


def test_a_full_disk_stops_a_run_that_then_resumes_whole(small_server, made, undisturbed, tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    arguments = command(small_server, made, run := tmp_path / "run")
    stopped = telecine(*arguments, preexec_fn=fill_disk)
    assert stopped.returncode == 1
    assert "File too large" in stopped.stderr.splitlines()[-1]
    assert "Traceback" not in stopped.stderr
    *kept, _ = (run / "answers.jsonl").read_text().split("\n")
    assert 0 < len(kept) < 24
    assert telecine(*arguments).returncode == 0
    assert (run / "answers.jsonl").read_text().splitlines()[: len(kept)] == kept
    assert len(records(run)) == 24
    assert results(run) == undisturbed


def test_two_clients_cannot_write_one_run(small_server, made, tmp_path):
    arguments = command(small_server, made, run := tmp_path / "run")
    with part_way(arguments, run, 1) as first:
        first.send_signal(signal.SIGSTOP)
        assert_refused(telecine(*arguments), "another telecine is writing")


@pytest.mark.full
async def test_an_idle_stream_does_not_go_on_with_another_model(small_model, tmp_path):
    other = write_family("internvl", tmp_path / "other", lambda model: model.lm_head.weight.mul_(2))
    query = Query([Message("Hello")], max_tokens=1)
    with serving(small_model, "transformers", tmp_path) as first:
        async with AsyncClient(first.address, reconnect_seconds=60) as client:
            with client.batch() as answer:
                await answer(query)
                first.process.kill()
                first.process.wait()
                with serving(other, "transformers", tmp_path, "--listen", first.address):
                    await asyncio.sleep(0.5)  # For the loop to see that the stream has ended.
                    with pytest.raises(RequestError, match="another model_digest"):
                        await answer(query)
