"""Reads a letter out of a response: as the official scorer does, and as a person would."""

import re
from collections.abc import Sequence
from functools import cache

from telecine.evals.thinking import after_thinking

LETTERS = "ABCDEFGH"  # Video-MME has four options, and a user's own questions up to eight.

_OFFICIAL_PREFIXES = (
    "The best answer is",
    "The correct answer is",
    "The answer is",
    "The answer",
    "Answer:",
    "Option:",
    "The correct answer",
    "The correct option",
)


def letters_for(options: Sequence[str]) -> str:
    return LETTERS[: max(len(options), 4)]


def without_letter(option: str) -> str:
    return re.sub(r"^[A-H][.)]\s*", "", option)


def official_letter(response: str, options: Sequence[str] = ()) -> str:
    """The first A to D left after deleting stock phrases, even inside a word. "" if none."""
    text = response.strip()
    for prefix in _OFFICIAL_PREFIXES:
        text = text.replace(prefix, "")
    letters = letters_for(options)
    return next((character for character in text if character in letters), "")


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


@cache
def _up_to(last: str, pattern: str) -> re.Pattern[str]:
    """The patterns are written for A to D."""
    return re.compile(pattern.replace("-D", f"-{last}").replace("a-d", f"a-{last.lower()}"))


def strict_letter(response: str, options: Sequence[str] = ()) -> str:
    """The one option that the response commits to, after any thinking. "" if none or several."""
    text = next((turn for turn in _END_OF_TURN.split(after_thinking(response)) if turn.strip()), "")
    text = re.sub(r"[*_`$]|\\boxed", "", text).strip()

    last = letters_for(options)[-1]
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
    if (opening := _up_to(last, _OPENING).match(text)) and len(listed) < 2:
        return "" if opening[2] else opening[1]
    mentioned = set(_up_to(last, _LETTER).findall(_up_to(last, _RULED_OUT).sub("", text)))
    return mentioned.pop() if len(mentioned) == 1 else ""


def _words(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
