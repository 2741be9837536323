import csv
import json
import re
import shutil

import pytest

from tests.support.evals import endpoint, forget_inputs, load, prompts, records
from tests.support.servers import assert_refused
from tests.support.speech import sounding_clip


@pytest.fixture
def evaluate(cli, tiny_server, made, run):
    def call(*options, data=made, server=tiny_server.address, **expected):
        common = "--out", run, "--server", server, "--max-tokens", 2
        return cli("eval", "video-mme", data, *common, *options, **expected)

    return call


def test_only_the_selected_videos_are_needed(evaluate, data, run):
    (data / "data/demo-4.mp4").unlink()
    evaluate("--frames", 1, "--duration", "Short", "--task-type", "ocr problems", data=data)
    assert sorted(prompts(run)) == [f"without_subtitles/00{n}/00{n}-2" for n in (1, 2)]


def test_a_blind_run_needs_and_shows_no_video(evaluate, data, run):
    shutil.rmtree(data / "data")
    finished = evaluate("--blind", "--subtitles", "with", "--all-subtitles", "--choices", data=data)
    assert "the model was shown no video" in finished.stdout
    for record in records(run):
        assert record["answer"]["receipt"]["media"] == []
        assert record["prompt"].startswith("This video's subtitles are listed below:\nHello")
        chances = record["answer"]["choice_probabilities"]
        assert record["answer"]["text"] == max("ABCD", key=chances.get)


def test_all_subtitles_include_those_between_the_frames(evaluate, run):
    options = "--frames", 2, "--subtitles", "with", "--duration", "long"
    evaluate(*options)
    assert not any("My name is" in text for text in prompts(run).values())
    assert_refused(evaluate(*options, "--all-subtitles", ok=False), "all_subtitles was false")
    shutil.rmtree(run)
    evaluate(*options, "--all-subtitles")
    assert all("My name is Priya" in text for text in prompts(run).values())


def test_a_custom_prompt(evaluate, tmp_path, run):
    (template := tmp_path / "p.txt").write_text('{question} {"as": 1}\r\n{subtitles}{options}\r\n')
    evaluate("--frames", 4, "--subtitles", "with", "--prompt", template, "--duration", "long")
    assert prompts(run)["with_subtitles/004/004-1"] == (
        '[video]\nWhat color is the ball? {"as": 1}\n'
        "This video's subtitles are listed below:\nHello, I am the narrator. My name is Priya.\n"
        "A. red.\nB. blue.\nC. green.\nD. yellow."
    )


def test_a_transcript_is_timed_and_labelled(evaluate, tiny_server, say, tmp_path, run):
    sounding_clip(tmp_path / "talk.mkv", {2: say("My brother plays the piano.")}, seconds=5)
    (table := tmp_path / "q.csv").write_text("video,question,A,B,answer\ntalk.mkv,What?,x,y,A\n")
    finished = evaluate("--frames", 1, "--transcript", data=table)
    assert "openai/whisper-tiny: the model did not hear the audio" in finished.stdout
    assert "Gain from transcript" in finished.stdout
    heard = prompts(run)["with_transcript/talk.mkv/talk.mkv#1"]
    assert re.search(r"automatic transcript.*\n\[00:02-00:0\d\] My brother plays the piano", heard)

    about = load(run, "run.json")
    about["settings"]["speech_model_digest"] = "another"
    (run / "run.json").write_text(json.dumps(about))
    refused = evaluate("--frames", 1, "--transcript", data=table, ok=False)
    assert 'speech_model_digest was "another"' in refused.stderr
    forget_inputs(run)
    asked = evaluate("--frames", 1, "--transcript", data=table).stderr
    assert "Asking 1 questions again: the transcript changed for talk.mkv" in asked
    assert "Asking" not in evaluate("--frames", 1, "--transcript", data=table).stderr

    shutil.rmtree(run)
    with endpoint(lambda text: "A") as served:
        listener = "--speech-server", tiny_server.address
        evaluate("--frames", 1, "--transcript", *listener, data=table, server=served.url)
    assert heard in prompts(run).values()


def test_a_sweep_makes_a_run_for_each_frame_count(evaluate, run):
    finished = evaluate("--sweep", "5,3", "--choices", "--duration", "medium")
    assert "By number of frames" in finished.stdout
    with (run / "sweep.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["frames"] for row in rows] == ["3", "5"]
    for row in rows:
        folder = run / f"frames-{row['frames']}"
        plan = records(folder)[0]["answer"]["receipt"]["media"][0]["plan"]
        assert len(plan["frame_indices"]) == int(row["frames"])
        speed = load(folder)["throughput"]["questions_per_second"]
        assert float(row["questions_per_second"]) == speed
    assert (run / "sweep.html").read_text().count('class="point"') == 2
