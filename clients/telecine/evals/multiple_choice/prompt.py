"""The text that follows a video's frames. The default wording is Video-MME's."""

from collections.abc import Sequence

from telecine.evals.multiple_choice.questions import LETTERS, Question
from telecine.evals.templates import fill

SUBTITLES = "This video's subtitles are listed below:\n{subtitles}\n"
TRANSCRIPT = "An automatic transcript of this video's speech is listed below:\n{subtitles}\n"
TEMPLATE = (
    "Select the best answer to the following multiple-choice question based on the video. "
    "Respond with only the letter ({letters}) of the correct option.\n"
    "{question}\n{options}\nThe best answer is:"
)


def prompt_text(
    question: Question,
    lines: Sequence[str] = (),
    template: str = TEMPLATE,
    heading: str = SUBTITLES,
) -> str:
    """The lines go under their heading, at the template's {subtitles} or else before it."""
    if "{subtitles}" not in template:
        template = "{subtitles}" + template
    return fill(
        template,
        subtitles=fill(heading, subtitles="\n".join(lines)) if lines else "",
        question=question.text,
        options="\n".join(question.options),
        letters=listed_letters(len(question.options)),
    )


def listed_letters(count: int) -> str:
    """Such as "A or B", and "A, B, or C"."""
    *others, last = list(LETTERS[:count])
    conjunction = ", or " if count > 2 else " or "
    return ", ".join(others) + conjunction + last
