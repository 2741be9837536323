import json
import shutil
import zipfile

import pyarrow.parquet
import pytest

from tests.support.evals import part_way, records, results, run_command
from tests.support.servers import assert_refused

TABLE = "videomme/test-00000-of-00001.parquet"


def arguments(server, data, run, *options):
    # No other test takes six frames of these clips, so the first run finds the cache cold.
    common = "--server", server.address, "--frames", 6, "--subtitles", "both", "--max-tokens", 3
    return "eval", "video-mme", data, "--out", run, *common, *options


def evaluate(*parameters, **expected):
    return run_command(*arguments(*parameters), **expected)


@pytest.fixture(scope="session")
def undisturbed(tiny_server, made, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    growth, finished = tiny_server.watch(), evaluate(tiny_server, made, run)
    assert finished.returncode == 0, finished.stderr
    assert growth("telecine_decodes_total") == 4
    return run, finished


def test_it_writes_official_results_and_a_summary(undisturbed):
    run, finished = undisturbed
    summary = json.loads((run / "summary.json").read_text())
    for condition in "without_subtitles", "with_subtitles":
        path = run / f"results.{condition}.json"
        video, *_ = json.loads(path.read_text())
        assert list(video) == ["video_id", "duration", "domain", "sub_category", "questions"]
        fields = "question_id", "task_type", "question", "options", "answer", "response"
        assert [tuple(question) for question in video["questions"]] == [fields] * 3
        scored = json.loads(run_command("score", "video-mme", path, "--json").stdout)
        assert scored == summary["accuracy"][condition]
        assert scored["overall"]["total"] == 12
    speed = summary["throughput"]
    assert speed["questions_per_second"] * speed["seconds"] == pytest.approx(24)
    assert speed["video_hours_per_second"] * speed["seconds"] == pytest.approx(46 / 3600)
    assert speed["visual_cache"] == {"miss": 4, "device": 20, "host": 0, "disk": 0}
    assert {"decode", "encode", "prefill"} <= set(speed["stage_seconds"])
    assert "24/24" in finished.stderr
    for heading in "with subtitles", "By task type", "Questions/s", "p99", "Seconds by stage":
        assert heading in finished.stdout


def test_subtitles_lengthen_only_their_own_prompts(undisturbed):
    tokens = {r["id"]: r["answer"]["receipt"]["prompt_tokens"] for r in records(undisturbed[0])}
    assert tokens["with_subtitles/001/001-1"] > tokens["without_subtitles/001/001-1"] + 15


def test_the_archives_as_downloaded(tiny_server, undisturbed, data, run):
    for archive, pattern in [
        ("videos_chunked_01.zip", "data/demo-[12].mp4"),
        ("videos_chunked_02.zip", "data/demo-[34].mp4"),
        ("subtitle.zip", "subtitle/*"),
    ]:
        with zipfile.ZipFile(data / archive, "w", zipfile.ZIP_DEFLATED) as packed:
            for path in list(data.glob(pattern)):
                packed.write(path, path.relative_to(data))
                path.unlink()
    for upload in (tiny_server.cache / "uploads-v1").iterdir():
        upload.unlink()
    assert evaluate(tiny_server, data, run).returncode == 0
    assert results(run) == results(undisturbed[0])


def test_other_layouts_and_names(tiny_server, undisturbed, data, run):
    (data / "data").rename(data / "video")
    (data / "video/demo-1.mp4").rename(data / "video/-demo.MP4")
    (data / "subtitle/demo-1.srt").rename(data / "subtitle/-demo.SRT")
    rows = pyarrow.parquet.read_table(data / TABLE).to_pylist()
    rows = [row | {"videoID": row["videoID"].replace("demo-1", "-demo")} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data / TABLE)
    assert evaluate(tiny_server, data, run, "--server", tiny_server.address).returncode == 0
    assert results(run) == results(undisturbed[0])


def test_a_video_with_no_subtitles_gets_the_plain_prompt(tiny_server, data, run):
    (data / "subtitle/demo-1.srt").unlink()
    assert evaluate(tiny_server, data, run).returncode == 0
    tokens = {r["id"]: r["answer"]["receipt"]["prompt_tokens"] for r in records(run)}
    assert tokens["with_subtitles/001/001-1"] == tokens["without_subtitles/001/001-1"]


def test_a_killed_run_resumes_and_repeats_nothing(tiny_server, undisturbed, data, run):
    command = arguments(tiny_server, data, run, "--videos-at-once", 1)
    with part_way(command, run, answers=1):
        pass  # Leaving the block kills it.
    kept = len(records(run))
    assert 0 < kept < 24
    with (run / "answers.jsonl").open("a") as file:
        file.write('{"id": "a line cut sh')
    assert run_command(*command).returncode == 0
    assert [record["sitting"] for record in records(run)] == [1] * kept + [2] * (24 - kept)
    assert results(run) == results(undisturbed[0])

    summary, growth = (run / "summary.json").read_text(), tiny_server.watch()
    assert run_command(*command).returncode == 0
    assert growth("telecine_requests_total", method="Evaluate") == 0
    assert (run / "summary.json").read_text() == summary


def test_a_bad_video_fails_its_own_questions_until_it_is_mended(
    tiny_server, undisturbed, made, data, run
):
    (data / "data/demo-2.mp4").write_text("not a video")
    finished = evaluate(tiny_server, data, run)
    assert "6 questions failed" in finished.stdout
    assert "not a readable video" in finished.stdout
    summary = json.loads((run / "summary.json").read_text())
    assert len(summary["failures"]) == 6
    assert summary["accuracy"]["with_subtitles"]["strict"]["overall"]["total"] == 12

    shutil.copy(made / "data/demo-2.mp4", data / "data")
    assert "failed" not in evaluate(tiny_server, data, run).stdout
    assert results(run) == results(undisturbed[0])


def test_resuming_with_other_settings_is_refused(tiny_server, undisturbed, made):
    run, before = undisturbed[0], results(undisturbed[0])
    refused = evaluate(tiny_server, made, run, "--frames", 2, ok=False)
    assert_refused(refused, "frames was 6, and is now 2")
    assert results(run) == before
