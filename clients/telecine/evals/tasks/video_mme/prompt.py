"""The benchmark's fixed prompt, which follows the frames."""

from collections.abc import Sequence

from telecine.evals.tasks.video_mme.extraction import LETTERS, without_letter
from telecine.evals.tasks.video_mme.results import Question
from telecine.evals.templates import fill

SUBTITLES = "This video's subtitles are listed below:\n{subtitles}\n"
TRANSCRIPT = "An automatic transcript of this video's speech is listed below:\n{subtitles}\n"
QUESTION = (
    "Select the best answer to the following multiple-choice question based on the video. "
    "Respond with only the letter ({letters}) of the correct option.\n"
    "{question}\n{options}\nThe best answer is:"
)


def prompt(
    question: Question,
    lines: Sequence[str] = (),
    template: str = QUESTION,
    heading: str = SUBTITLES,
) -> str:
    """The lines go under their heading, at the template's {subtitles} or else before it."""
    return fill(
        template if "{subtitles}" in template else "{subtitles}" + template,
        subtitles=fill(heading, subtitles="\n".join(lines)) if lines else "",
        question=question.question,
        options="\n".join(question.options),
        letters=listed_letters(len(question.options)),
    )


def listed_letters(count: int) -> str:
    *others, last = list(LETTERS[:count])
    return f"{', '.join(others)}{',' * (count > 2)} or {last}"


def lettered(texts: Sequence[str]) -> list[str]:
    return [f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)]


def rotated(question: Question, turns: int) -> Question:
    """Each option moves this many letters on, and the last ones wrap round to the first."""
    if not turns:
        return question
    texts = [without_letter(option) for option in question.options]
    answer = LETTERS[(LETTERS.index(question.answer) + turns) % len(texts)]
    options = lettered(texts[-turns:] + texts[:-turns])
    return question.model_copy(update={"options": options, "answer": answer})
