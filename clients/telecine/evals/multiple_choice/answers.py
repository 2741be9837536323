"""Reads the chosen letter out of a response, as a person would."""

import re
from collections.abc import Sequence
from functools import cache

from telecine.evals.multiple_choice.questions import LETTERS, without_letter
from telecine.evals.thinking import after_thinking

# A capital on its own, and not the article in "A cat" or a piece of "D.C." or "B-side".
_LETTER = (
    r"(?<![A-Za-z0-9'’-])(?<![A-Z]\.)"  # noqa: RUF001
    r"(A(?! +(?!(?:is|was|and|or|because|since|as|seems|would|best)\b)[A-Za-z0-9])|[B-D])"
    r"(?![A-Za-z0-9]|['’-]\w|\.[A-Z]\.)"  # noqa: RUF001
)
_HEDGE = r"[.)\]]?\s*(?:,|/|or|and)\s*[(\[]?[A-D](?![A-Za-z0-9]| +[a-z])"
_STATED = (
    r"(?i:\banswer\b(?:\s+(?:is|would be|should be|must be))?|"
    r"\b(?:option|choice)\s*(?:is\b|:))[\s:=\"'(\[{-]*(?i:option\s+)?[(\[]?"
    rf"(?:{_LETTER}|([a-d])(?=\W*$))({_HEDGE})?"
)
_OPENING = rf"[(\[\"']?{_LETTER}(?=[.):,\]\"'\n]| +[-–—(]|$)({_HEDGE})?"  # noqa: RUF001
_RULED_OUT = (
    r"(?i:\bnot|n't|\bneither|\bnor)\s+(?i:option\s+)?\(?[A-D]\b|"
    r"\b[A-D]\)?\s+is\s+(?:not|wrong|incorrect)\b"
)
_END_OF_TURN = re.compile(r"<\|\w+\|>")


def letters_for(options: Sequence[str]) -> str:
    """The letters that can be an answer: at least A to D, as a results file may omit options."""
    return LETTERS[: max(len(options), 4)]


@cache
def _up_to(last: str, pattern: str) -> re.Pattern[str]:
    """Compiles a pattern that is written for A to D, for the letters from A to `last`."""
    return re.compile(pattern.replace("-D", f"-{last}").replace("a-d", f"a-{last.lower()}"))


def strict_letter(response: str, options: Sequence[str] = ()) -> str:
    """The one option that the response commits to, after any thinking. "" if none or several."""
    turns = _END_OF_TURN.split(after_thinking(response))
    text = next((turn for turn in turns if turn.strip()), "")
    text = re.sub(r"[*_`$]|\\boxed", "", text).strip()

    last = letters_for(options)[-1]
    # The rules go from the plainest form of answer to the loosest.
    if bare := _up_to(last, r"\W*([A-Da-d])\W*").fullmatch(text):
        return bare[1].upper()
    spelled = [
        letter
        for letter, option in zip(LETTERS, options, strict=False)
        if _words(text) == _words(without_letter(option))
    ]
    if len(spelled) == 1 and text:
        return spelled[0]
    if stated := _up_to(last, _STATED).findall(text):
        capital, lower, hedge = stated[-1]  # A later statement corrects an earlier one.
        return "" if hedge else str(capital or lower).upper()
    listed = set(_up_to(last, r"(?m)^\(?([A-D])[.)] ").findall(text))
    opening = _up_to(last, _OPENING).match(text)
    if opening and len(listed) < 2:
        letter, hedge = opening.groups()
        return "" if hedge else letter
    mentioned = set(_up_to(last, _LETTER).findall(_up_to(last, _RULED_OUT).sub("", text)))
    return mentioned.pop() if len(mentioned) == 1 else ""


def _words(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
