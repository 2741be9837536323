from types import SimpleNamespace

import pytest

from tests.support.evals import results
from tests.support.media import clip
from tests.support.questions import write_questions
from tests.support.servers import serving, telecine


@pytest.fixture(scope="package")
def exam(small_model, tmp_path_factory):
    """Three questions on each of twelve videos, and a single server's answers to them."""
    folder = tmp_path_factory.mktemp("exam")
    videos = [clip(folder / f"{n}.mp4", 8 + 3 * n, seed=n) for n in range(12)]
    table = write_questions(folder / "questions.csv", videos)

    def command(run, *servers, frames=3, at_once=2):
        options = "--frames", frames, "--max-tokens", 12, "--videos-at-once", at_once
        named = (f"--server={server}" for server in servers)
        return "eval", "video-mme", table, "--out", run, *named, *options

    answers = {}
    with serving(small_model, "transformers", folder) as server:
        for frames in 3, 4:
            run = folder / f"run-{frames}"
            assert telecine(*command(run, server.address, frames=frames)).returncode == 0
            answers[frames] = results(run)
    assert answers[3] != answers[4]
    return SimpleNamespace(videos=videos, command=command, answers=answers)
