"""`telecine eval video-mme`, where a scripted endpoint or no server at all will do."""

import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.evals import endpoint, figures, load
from tests.support.servers import assert_refused

TABLE = "videomme/test-00000-of-00001.parquet"


@pytest.fixture
def evaluate(cli, made, run, tmp_path):
    def call(*options, data=made, server=f"unix:{tmp_path / 'absent'}", **expected):
        common = "--out", run, "--server", server, "--max-tokens", 2
        return cli("eval", "video-mme", data, *common, *options, **expected)

    return call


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
    speed = load(run)["throughput"]
    assert (speed["questions"], speed["answers"]) == (12, 48)
    assert speed["questions_per_second"] * speed["seconds"] == pytest.approx(12)


def test_a_cut_off_answer_is_reported_though_a_letter_can_be_read(evaluate):
    cut = {"message": {"content": "Option B shows"}, "finish_reason": "length"}
    with endpoint(lambda text: cut if "color" in text else "C") as served:
        finished = evaluate("--blind", server=served.url)
    assert finished.stdout.startswith("4 of 12 answers were cut off by --max-tokens")


def test_the_gain_from_subtitles(evaluate):
    def reply(text):
        told = re.search(r"My name is (\w+)", text)
        return told[1] if told and "narrator's" in text else "No idea"

    with endpoint(reply) as served:
        finished = evaluate("--blind", "--subtitles", "both", "--all-subtitles", server=served.url)
    assert finished.stdout.startswith("12 of 12 answers without subtitles name no option")
    gains = r"Gain from all subtitles.*overall +\+33\.3 \(p=0\.125\).*duration: long +\+33\.3"
    assert re.search(gains, finished.stdout, re.DOTALL)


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
            ["--prompt", str(Path(__file__).with_name("test_score.py"))],
            "has no {question} or {options}",
        ),
        (["--template-option", "x"], "NAME=VALUE"),
    ],
)
def test_mistakes_are_named_before_any_work(evaluate, run, options, cause):
    assert_refused(evaluate(*options, ok=False), cause)
    assert not run.exists()


def drop_column(data):
    table = pyarrow.parquet.read_table(data / TABLE)
    pyarrow.parquet.write_table(table.drop_columns("answer"), data / TABLE)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: (data / "data/demo-3.mp4").unlink(), "lacks 1 of 4 videos: demo-3.mp4"),
        (lambda data: shutil.rmtree(data / "subtitle"), "has no subtitles"),
        (lambda data: (data / TABLE).unlink(), "one question table"),
        (lambda data: (data / TABLE).write_text("version https"), "not a readable Parquet"),
        (lambda data: (data / "subtitle.zip").write_text("PK"), "damaged or incomplete"),
        (drop_column, "no column answer"),
    ],
)
def test_a_faulty_data_set_is_named_before_any_work(evaluate, data, run, spoil, cause):
    spoil(data)
    assert_refused(evaluate("--subtitles", "both", data=data, ok=False), cause)
    assert not run.exists()
