"""A made-up benchmark that differs from Video-MME in every way that a benchmark can."""

import json
import re
from dataclasses import replace

import pytest

from telecine import Message
from telecine.evals.multiple_choice.benchmark import Context, MultipleChoiceBenchmark
from telecine.evals.multiple_choice.questions import Dataset, Entry, Question, by_video, lettered
from telecine.evals.multiple_choice.subtitles import Cue
from telecine.evals.scoring import Metric
from tests.support.evals import endpoint, figures, load, prompts, register
from tests.support.servers import assert_refused

MEAN_OF_TASKS = Metric("mean of the tasks", macro_over="task_type")
WHOLE_SETS = Metric("whole sets")


class Quiz(MultipleChoiceBenchmark):
    name = "quiz"
    max_tokens = 5

    def load(self, data, select, needs_videos):
        questions = [
            Question(
                id=str(number),
                video_id=row["clip"],
                text=row["ask"],
                options=lettered(row["candidates"]),
                answer="ABCDE"[row["right"]],
                labels={"task_type": row["task"]},
                metadata={"set": row["set"]},
            )
            for number, row in enumerate(json.loads((data / "quiz.json").read_text()))
        ]
        entries = [
            Entry.on_disk(asked, data / f"data/{name}.mp4", data / "words.json")
            for name, asked in by_video(select(questions)).items()
        ]
        return Dataset("Quiz", str(data), entries)

    @staticmethod
    def read_subtitles(file):
        return [Cue(*cue) for cue in json.loads(file.read_text())]

    def prompt(self, question, context: Context):
        parts = [context.video] if context.video else []
        if context.frame_times:  # Each frame, and then what is said at it.
            parts = []
            for time in context.frame_times:
                parts.append(replace(context.video, frames=None, times=(time,)))
                parts += {c.text for c in context.cues if c.start_ms < time * 1000 < c.end_ms}
        options = zip(question.letters, question.option_texts, strict=True)
        listed = " ".join(f"({letter}) {text}" for letter, text in options)
        return [Message([*parts, f"{question.text} {listed}"])]

    @staticmethod
    def parse(response, options):
        found = re.match(r"#(\d)", response)
        return "ABCDE"[int(found[1])] if found else ""

    @classmethod
    def aggregate(cls, scorecard, questions):
        sets = {question.id: question.metadata["set"] for question in questions}

        def rescored(outcomes):
            spoiled = {sets[each.id] for each in outcomes if each.status != "correct"}
            for each in outcomes:
                own = {
                    MEAN_OF_TASKS.name: float(each.status == "correct"),
                    WHOLE_SETS.name: float(sets[each.id] not in spoiled),
                }
                yield replace(each, scores=each.scores | own)

        conditions = {name: list(rescored(each)) for name, each in scorecard.conditions.items()}
        metrics = [MEAN_OF_TASKS, WHOLE_SETS, *scorecard.metrics]
        return replace(scorecard, conditions=conditions, metrics=metrics)


ROWS = [
    ("demo-1", "Colour?", ["red", "blue"], 0, "seeing", 1),
    ("demo-1", "Word?", ["PIANO", "TIGER", "RIVER"], 0, "seeing", 1),
    ("demo-2", "Shape?", ["ball", "cube"], 0, "seeing", 2),
    ("demo-2", "Name?", ["Al", "Bo", "Cy", "Di", "Kenji"], 4, "hearing", 2),
]


@pytest.fixture
def quiz(cli, data, run, monkeypatch):
    register(monkeypatch, Quiz)
    columns = "clip", "ask", "candidates", "right", "task", "set"
    rows = [dict(zip(columns, row, strict=True)) for row in ROWS]
    (data / "quiz.json").write_text(json.dumps(rows))
    (data / "words.json").write_text(json.dumps([[-1, 500, "Hello."], [3000, 9000, "Bye."]]))
    with endpoint(lambda text: "#0") as served:

        def call(*options, **expected):
            command = "eval", "quiz", data, "--out", run, "--server", served.url
            return cli(*command, *options, **expected)

        call.asked = served.asked
        yield call


def test_its_prompt_parser_and_scores_are_used(cli, quiz, data, run):
    quiz("--blind", "--rotations")
    assert prompts(run)["without_subtitles/demo-1/0"] == "Colour? (A) red (B) blue"
    assert prompts(run)["rotated_1/without_subtitles/demo-1/0"] == "Colour? (A) blue (B) red"
    assert [each.body["max_tokens"] for each in quiz.asked] == [5] * 12
    scores = {metric: value for (_, metric, _), value in figures(run).items()}
    assert scores["strict accuracy"] == 0.75
    assert scores["mean of the tasks"] == pytest.approx(0.5)
    assert scores["whole sets"] == 0.5

    (data / "quiz.json").unlink()
    assert re.search(r"mean of the tasks +50\.0", cli("report", run).stdout)
    assert json.loads(cli("compare", run, run, "--json").stdout)["measure"] == "mean of the tasks"


def test_it_selects_resumes_and_names_what_is_missing(quiz, data, run):
    (data / "data/demo-1.mp4").unlink()
    assert_refused(quiz("--frames", 1, ok=False), "lacks 1 of 2 videos: demo-1")
    for _ in range(2):
        quiz("--blind", "--task-type", "Hearing")
    assert len(quiz.asked) == 1
    assert load(run, "run.json")["settings"]["task_types"] == ["Hearing"]
    (data / "quiz.json").write_text((data / "quiz.json").read_text().replace("Kenji", "Ken"))
    quiz("--blind", "--task-type", "Hearing")
    assert len(quiz.asked) == 2


def test_subtitles_can_go_between_the_frames_in_a_sweep(quiz, run):
    finished = quiz("--sweep", 2, "--subtitles", "with", "--sample", 2, "--preview-frames", 0)
    assert prompts(run / "frames-2")["with_subtitles/demo-1/0"] == (
        "[video]\nHello.\n[video]\nBye.\nColour? (A) red (B) blue"
    )
    assert re.search(r"mean of the tasks.*\n.*\n 2 +with subtitles +50\.0", finished.stdout)
