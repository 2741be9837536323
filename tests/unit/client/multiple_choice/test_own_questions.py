import json

import pytest

from telecine import TelecineError
from telecine.evals.multiple_choice.own_questions import read_own_questions
from tests.support.evals import endpoint, load, prompts

CLEAN = "video,question,A,B,C,answer\nv/a.mp4,How many?,1,2,3,B\n"
ROW = {"video": "v/a.mp4", "question": "How many?"}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "v").mkdir()
    (tmp_path / "v/a.mp4").write_text("a video")

    def call(text):
        (path := tmp_path / ("q.jsonl" if text[0] == "{" else "q.csv")).write_text(text)
        return read_own_questions(path).entries

    return call


@pytest.mark.parametrize(
    "text",
    [
        "Quiz\n\nVideo;Question;a;b;c;d;Answer\nv\\a.mp4; How many? ;1;2;3;;b)\n",
        "video,question,A,B,C,answer\nv/a.mp4,How many?,A. 1,B. 2,C. 3,B. 2\n",
        'video,question,options,answer\nv/a.mp4,How many?,"[1, 2, 3]",B\n',
        json.dumps(ROW | {"options": ["A. 1", "B. 2", "C. 3"], "answer": "B"}),
    ],
)
def test_the_ways_to_write_a_question(read, text):
    [entry] = read(text)
    assert [entry] == read(CLEAN)
    [question] = entry.questions
    assert (question.options, question.answer) == (["A. 1", "B. 2", "C. 3"], "B")


def test_an_answer_may_be_an_options_text(read):
    [entry] = read("video,question,A,B,answer\nv/a.mp4,Is it?,Yes,No,no\n")
    assert entry.questions[0].answer == "B"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("a.mp4", "b.mp4"), "lacks 1 of 1 videos: v/b.mp4"),
        (CLEAN.replace("answer", "key"), "no column answer"),
        (CLEAN.replace(",B\n", ",D\n"), "line 2: .*neither one of A, B, C"),
        (CLEAN.replace("1,2,3,B", "2,1,5,1"), "could be an option's text or its position"),
        (CLEAN.replace("1,2,3", "1,,3"), "option B is empty"),
        (CLEAN.replace("1,2,3,B", "1,,,A"), "2 to 8 options"),
        ("id,video,question,A,B,answer\n" + "1,v/a.mp4,Q,x,y,A\n" * 2, "id 1 2 times"),
        ("video,question,A,B,answer,subtitles\nv/a.mp4,Q,x,y,A,b.srt\n", "b.srt, which do not"),
    ],
)
def test_a_faulty_question_is_named(read, text, cause):
    with pytest.raises(TelecineError, match=cause):
        read(text)


def test_they_run_as_video_mme_does(cli, data, run):
    (data / "subtitle/demo-1.srt").rename(data / "data/demo-1.srt")
    (table := data / "quiz.csv").write_text(
        "video,question,A,B,C,D,E,answer,task_type\n"
        "data/demo-1.mp4,Who?,Al,Bo,Cy,Di,Maria,Maria,names\n"
        "data/demo-2.mp4,Is it red?,Yes,No,,,,B,colours\n"
    )
    with endpoint(lambda text: "E" if "name is Maria" in text else "A") as served:
        options = "--server", served.url, "--frames", 4, "--subtitles", "with"
        finished = cli("eval", "video-mme", table, "--out", run, *options)
    assert finished.stdout.startswith("Questions from quiz.csv")
    assert "Published" not in finished.stdout
    listed = {text.partition("letter (")[2].partition(")")[0] for text in prompts(run).values()}
    assert listed == {"A or B", "A, B, C, D, or E"}
    scored = json.loads(
        cli("score", "video-mme", run / "results.with_subtitles.json", "--json").stdout
    )
    assert scored == load(run)["accuracy"]["with_subtitles"]
    assert [cell["correct"] for cell in scored["by_task_type"].values()] == [1, 0]
