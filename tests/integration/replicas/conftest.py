import signal
from collections import Counter

import pytest

from tests.support.evals import load, part_way, records, results
from tests.support.media import clip
from tests.support.questions import write_questions


class Workload:
    """Three questions on each of twelve videos. Replicas must answer as a single server does."""

    def __init__(self, folder, single_server):
        self.videos = [clip(folder / f"{n}.mp4", 8 + 3 * n, seed=n) for n in range(12)]
        self._table = write_questions(folder / "questions.csv", self.videos)
        self._folder = folder
        self._single_server = single_server

    def check_a_cold_run(self, cli, run, address, metrics_pages):
        """`metrics_pages()` gives each replica's page. None may have seen the videos before."""
        shown = cli(*self._command(run, address, frames=3, at_once=2))
        assert results(run) == self._expected(cli, frames=3)
        assert len({(record["group"], record["replica"]) for record in records(run)}) == 12

        shares, pages = load(run)["throughput"]["replicas"], metrics_pages()
        assert list(shares) == ["replica 0", "replica 1"]
        decodes = [page.total("telecine_decodes_total") for page in pages]
        assert decodes == [share["groups"] for share in shares.values()]
        assert sum(decodes) == 12
        uploaded = sum(page.total("telecine_uploaded_bytes_total") for page in pages)
        assert uploaded == sum(video.stat().st_size for video in self.videos)
        files = [(run / name).read_text() for name in ("report.html", "report.md")]
        for report in shown.stdout, *files:
            assert "replica 1" in report

    def check_a_run_that_loses_a_replica(self, cli, run, address, kill):
        with part_way(self._command(run, address, frames=4, at_once=1), run, 4) as client:
            client.send_signal(signal.SIGSTOP)
            assert len(records(run)) < 30
            kill()
            client.send_signal(signal.SIGCONT)
            assert client.wait(120) == 0
            assert b"whose work moves to the others" in client.stderr.read()
        assert list(Counter(record["id"] for record in records(run)).values()) == [1] * 36
        assert results(run) == self._expected(cli, frames=4) != self._expected(cli, frames=3)

    def _command(self, run, address, frames, at_once):
        options = "--frames", frames, "--max-tokens", 12, "--videos-at-once", at_once
        return "eval", "video-mme", self._table, "--out", run, "--server", address, *options

    def _expected(self, cli, frames):
        run = self._folder / f"single-server-{frames}"
        if not run.exists():
            cli(*self._command(run, self._single_server.address, frames, at_once=2))
        return results(run)


@pytest.fixture(scope="module")
def workload(tiny_server, tmp_path_factory):
    return Workload(tmp_path_factory.mktemp("workload"), tiny_server)
