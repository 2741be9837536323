import pytest

from telecine.errors import TelecineError
from telecine.evals.tasks.video_mme.prompt import prompt
from telecine.evals.tasks.video_mme.results import Question
from telecine.evals.tasks.video_mme.subtitles import lines_at, read_cues

SRT = """1
00:00:01,000 --> 00:00:03,000
<font color="white" size=".72c">one
and <i>more</i></font>

2
00:00:02,000 --> 00:00:04,350
two é

3
00:00:05,000 --> 00:00:06,000
<font color="white"> </font>

4
00:00:05,000 --> 00:00:07,000
four
"""


@pytest.mark.parametrize(
    "text", [SRT, "\ufeff" + SRT.replace("\n", "\r\n"), SRT.replace(",", "."), f"\n\n{SRT}\n\n"]
)
def test_each_frame_takes_the_first_cue_strictly_around_it(tmp_path, text):
    (tmp_path / "a.srt").write_bytes(text.encode())
    lines = lines_at(read_cues(tmp_path / "a.srt"), [0.5, 1.0, 1.5, 2.5, 3.0, 4.35, 5.5, 6.5, 9])
    assert lines == ["one and more", "one and more", "two é", "four"]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a transcript", "not in SRT"), (SRT.encode("cp1252"), "not UTF-8")]
)
def test_an_unreadable_file_is_named(tmp_path, content, cause):
    (tmp_path / "a.srt").write_bytes(content)
    with pytest.raises(TelecineError, match=rf"a\.srt is {cause}"):
        read_cues(tmp_path / "a.srt")


def test_the_prompt():
    fields = {"question_id": "1", "task_type": "", "answer": "A", "response": ""}
    question = Question(question="Which {one}?", options=["A. a", "B. b", "C. c", "D. d"], **fields)
    bare = (
        "Select the best answer to the following multiple-choice question based on the video. "
        "Respond with only the letter (A, B, C, or D) of the correct option.\n"
        "Which {one}?\nA. a\nB. b\nC. c\nD. d\nThe best answer is:"
    )
    assert prompt(question) == bare
    assert (
        prompt(question, ["x", "{y}"])
        == "This video's subtitles are listed below:\nx\n{y}\n" + bare
    )
