"""The benchmark's fixed prompt, which follows the frames."""

from collections.abc import Sequence

from telecine.evals.video_mme.results import Question

SUBTITLES = "This video's subtitles are listed below:\n{subtitles}\n"
QUESTION = (
    "Select the best answer to the following multiple-choice question based on the video. "
    "Respond with only the letter (A, B, C, or D) of the correct option.\n"
    "{question}\n{options}\nThe best answer is:"
)


def prompt(question: Question, subtitles: Sequence[str] = ()) -> str:
    opening = SUBTITLES.format(subtitles="\n".join(subtitles)) if subtitles else ""
    options = "\n".join(question.options)
    return opening + QUESTION.format(question=question.question, options=options)
