"""format_1/ is a run of the demo's clips on the tiny model, as the first release wrote it."""

import json
import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from tests.support.evals import load, records
from tests.support.servers import assert_refused


@pytest.fixture
def old(run):
    return shutil.copytree(Path(__file__).with_name("format_1"), run)


def test_it_reports_and_compares(cli, old):
    assert "By task type" in cli("report", old).stdout
    assert "What color is the ball?" in (old / "report.html").read_text()
    assert load(old)["throughput"]["questions"] == 24
    compared = json.loads(cli("compare", old, old, "--json").stdout)
    assert compared["conditions"]["with_subtitles"]["difference"]["count"] == 12


def test_it_resumes_with_its_own_settings_only(cli, tiny_server, made, old):
    about, info = load(old, "run.json"), tiny_server.client.info()
    # The tiny model's files and best precision depend on the host.
    about["settings"] |= {n: getattr(info, n) for n in ("model_digest", "dtype", "vision_dtype")}
    (old / "run.json").write_text(json.dumps(about))
    kept = records(old)[:20]
    for record in kept:  # The clips' bytes depend on the version of the encoder.
        video = made / f"data/demo-{int(record['group'])}.mp4"
        record["answer"]["receipt"]["media"][0]["media_id"] = blake3(video.read_bytes()).hexdigest()
    (old / "answers.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    options = "--server", tiny_server.address, "--frames", 4, "--subtitles", "both"
    command = "eval", "video-mme", made, "--out", old, *options, "--max-tokens", 3
    for option in "rotations", "choices", "blind":
        refused = cli(*command, f"--{option}", "--all-subtitles", ok=False)
        assert_refused(refused, f"{option} was false, and is now true")
    cli(*command)
    assert [record["sitting"] for record in records(old)] == [1] * 20 + [2] * 4
