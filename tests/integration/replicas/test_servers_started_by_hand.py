"""Several --server, each with a cache of its own."""

import signal
from contextlib import ExitStack

import pytest

from telecine import Client, RequestError, Video
from tests.support.evals import load, part_way, records, results
from tests.support.servers import serving


@pytest.fixture(scope="module")
def servers(small_model, tmp_path_factory):
    with ExitStack() as stack:
        yield [
            stack.enter_context(serving(small_model, "transformers", tmp_path_factory.mktemp(name)))
            for name in "ab"
        ]


def addresses(servers):
    return [server.address for server in servers]


def test_a_rerun_finds_each_video_where_it_went(servers, exam, cli, tmp_path):
    cli(*exam.command(tmp_path / "first", *addresses(servers), at_once=1))
    cli(*exam.command(tmp_path / "again", *reversed(addresses(servers)), at_once=12))
    assert results(tmp_path / "first") == results(tmp_path / "again") == exam.answers[3]
    assert load(tmp_path / "again")["throughput"]["cache_state"] == "warm"
    assert sum(server.metric("telecine_decodes_total") for server in servers) == 12
    stored = [path.name for server in servers for path in (server.cache / "uploads-v1").iterdir()]
    assert len(stored) == len(set(stored)) == 12


def test_uploaded_files_can_be_asked_about_together(servers, exam):
    with Client(addresses(servers)) as client:
        videos = [Video(client.upload(video), 1) for video in exam.videos]
        assert len(client.ask(*videos, "?", max_tokens=1).receipt.media) == 12


def test_servers_of_different_models_are_refused(servers, tiny_server, exam, cli, run):
    mixed = servers[0].address, tiny_server.address
    assert "differ in model_digest" in cli(*exam.command(run, *mixed), ok=False).stderr
    assert not run.exists()
    with Client(mixed) as client, pytest.raises(RequestError, match="differ in model_digest"):
        client.ask("Hello")


def test_a_dead_servers_work_moves_without_waiting_for_it(servers, exam, run):
    with part_way(exam.command(run, *addresses(servers), frames=4, at_once=1), run, 4) as client:
        client.send_signal(signal.SIGSTOP)
        assert len(records(run)) < 30
        servers[1].process.kill()
        client.send_signal(signal.SIGCONT)
        assert client.wait(120) == 0
    assert len(records(run)) == 36
    assert results(run) == exam.answers[4]
