import pytest

from telecine.errors import TelecineError
from telecine.evals.multiple_choice.prompt import prompt_text
from telecine.evals.multiple_choice.questions import Question
from telecine.evals.multiple_choice.subtitles import cues_at, read_srt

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
    cues = cues_at(read_srt(tmp_path / "a.srt"), [0.5, 1.0, 1.5, 2.5, 3.0, 4.35, 5.5, 6.5, 9])
    assert [cue.text for cue in cues] == ["one and more", "one and more", "two é", "four"]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a transcript", "not in SRT"), (SRT.encode("cp1252"), "not UTF-8")]
)
def test_an_unreadable_file_is_named(tmp_path, content, cause):
    (tmp_path / "a.srt").write_bytes(content)
    with pytest.raises(TelecineError, match=rf"a\.srt is {cause}"):
        read_srt(tmp_path / "a.srt")


def test_the_prompt():
    question = Question("1", "v", "Which {one}?", ["A. a", "B. b", "C. c", "D. d"], "A")
    bare = (
        "Select the best answer to the following multiple-choice question based on the video. "
        "Respond with only the letter (A, B, C, or D) of the correct option.\n"
        "Which {one}?\nA. a\nB. b\nC. c\nD. d\nThe best answer is:"
    )
    assert prompt_text(question) == bare
    assert (
        prompt_text(question, ["x", "{y}"])
        == "This video's subtitles are listed below:\nx\n{y}\n" + bare
    )
