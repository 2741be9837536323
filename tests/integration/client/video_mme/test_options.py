import csv
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine.evals.tasks.video_mme.entries import Selection
from telecine.evals.tasks.video_mme.extraction import LETTERS, strict_letter, without_letter
from telecine.evals.tasks.video_mme.prompt import lettered, rotated
from telecine.evals.tasks.video_mme.results import DURATIONS, Question, VideoResults
from tests.support.evals import endpoint, figures, load, prompts, records
from tests.support.servers import assert_refused
from tests.support.speech import sounding_clip


@pytest.fixture
def evaluate(cli, tiny_server, made, run):
    def call(*options, data=made, server=tiny_server.address, **expected):
        common = "--out", run, "--server", server, "--max-tokens", 2
        return cli("eval", "video-mme", data, *common, *options, **expected)

    return call


def question(texts, answer="A"):
    fields = {"question_id": "q", "task_type": "t", "response": ""}
    return Question(options=lettered(texts), answer=answer, **fields)


@given(st.lists(st.sampled_from(["x", "y", "A. z", "B"]), min_size=2, max_size=8), st.data())
def test_rotations_put_the_right_option_at_every_letter(texts, data):
    right = data.draw(st.integers(0, len(texts) - 1))
    asked = [rotated(question(texts, LETTERS[right]), turns) for turns in range(len(texts))]
    assert sorted(each.answer for each in asked) == list(LETTERS[: len(texts)])
    for each in asked:
        assert each.options[LETTERS.index(each.answer)] == f"{each.answer}. {texts[right]}"
        assert sorted(map(without_letter, each.options)) == sorted(texts)


@given(st.integers(1, 30), st.integers())
def test_a_sample_is_even_across_durations_and_grows_by_adding(size, seed):
    labels = {"domain": "d", "sub_category": "s", "questions": [question("ab")]}
    videos = [VideoResults(video_id=str(n), duration=DURATIONS[n % 3], **labels) for n in range(30)]
    drawn = Selection(sample=size).apply(videos, seed)
    counts = Counter(video.duration for video in drawn)
    assert sorted(counts[name] for name in DURATIONS[:3]) == [(size + n) // 3 for n in range(3)]
    assert all(video in Selection(sample=size + 1).apply(videos[::-1], seed) for video in drawn)
    assert Selection(sample=9).apply(videos, 1) != Selection(sample=9).apply(videos, 2)


def test_letters_after_d_count_only_where_there_are_such_options():
    assert strict_letter("The answer is E.", lettered("vwxyz")) == "E"
    assert strict_letter("The answer is E.", lettered("wxyz")) == ""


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


def test_rotations_expose_a_model_that_always_says_a(evaluate, run):
    def reply(text):
        return re.search(r"([A-D])\. red", text)[1] if "color" in text else "A"

    with endpoint(reply) as served:
        finished = evaluate("--blind", "--rotations", server=served.url)
    assert len(served.asked) == 48
    scores = {measure: value for (_, measure, _), value in figures(run).items()}
    assert scores["strict accuracy"] == scores["mean over rotations"] == 0.25
    assert scores["right in every rotation"] == pytest.approx(1 / 12)
    assert re.search(r"A +75\.0 .*\n B +8\.3 ", finished.stdout)
    assert "12 of the 12 readable answers are A" in finished.stdout


def test_the_gain_from_subtitles(evaluate):
    def reply(text):
        told = re.search(r"My name is (\w+)", text)
        return told[1] if told and "narrator's" in text else "No idea"

    with endpoint(reply) as served:
        finished = evaluate("--blind", "--subtitles", "both", "--all-subtitles", server=served.url)
    assert finished.stdout.startswith("12 of 12 answers without subtitles name no option")
    gains = r"Gain from all subtitles.*overall +\+33\.3 \(p=0\.125\).*duration: long +\+33\.3"
    assert re.search(gains, finished.stdout, re.DOTALL)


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
    (run / "answers.jsonl").unlink()
    refused = evaluate("--frames", 1, "--transcript", data=table, ok=False)
    assert 'speech_model_digest was "another"' in refused.stderr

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


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--domain", "Sport"], "'Sport' is not among Demo"),
        (["--choices", "--thinking"], "no room for --thinking"),
        (["--all-subtitles"], "needs --subtitles"),
        (["--blind", "--subtitles", "with"], "add --all-subtitles"),
        (["--sweep", "4,x"], "frame counts such as"),
        (["--sweep", "4", "--frames", "4"], "cannot go with --frames"),
        (
            ["--prompt", str(Path(__file__).with_name("test_eval.py"))],
            "has no {question} or {options}",
        ),
        (["--template-option", "x"], "NAME=VALUE"),
    ],
)
def test_mistakes_are_named_before_any_work(evaluate, run, options, cause):
    assert_refused(evaluate(*options, ok=False), cause)
    assert not run.exists()
