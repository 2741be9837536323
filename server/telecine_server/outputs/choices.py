"""The probability that a reply starts with each choice, with or without a leading space."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from telecine_server.config import MAX_CHOICES
from telecine_server.errors import InvalidRequest, UserFacingError

NOT_NUMBERS = "the model's scores are not numbers: try --dtype bfloat16 or float32"
_OPENING_CHARACTERS = 1024  # Enough to settle a choice's first tokens, however long it is.


class Choices:
    """The tokens that tell a request's choices apart.

    A choice's form with a leading space is usually one token, " B". For a digit it is two, " " and
    "2", and scoring it takes a second step of the engine.
    """

    def __init__(self, texts: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        if not 2 <= len(texts) <= MAX_CHOICES:
            raise InvalidRequest(f"choices must number from 2 to {MAX_CHOICES}, not {len(texts)}")
        if not all(text.strip() for text in texts):
            raise InvalidRequest("a choice is blank")
        (self.space,) = encode(" ")
        self._starts: dict[str, set[tuple[int, ...]]] = {}  # Each choice's first tokens.
        owners: dict[tuple[int, ...], str] = {}
        for text in texts:
            opening = text.strip()[:_OPENING_CHARACTERS]
            forms = encode(opening), encode(f" {opening}")
            starts = {tuple(ids[:2] if ids[0] == self.space else ids[:1]) for ids in forms}
            for start in starts:
                if start in owners:
                    raise InvalidRequest(
                        f"the choices {owners[start][:80]!r} and {text[:80]!r} start with the same "
                        "token: label them with letters, and choose among the letters"
                    )
                owners[start] = text
            self._starts[text] = starts
        self.first_tokens = sorted({start[0] for start in owners})
        self.tokens_after_space = sorted({start[1] for start in owners if len(start) > 1})

    @property
    def answer_tokens(self) -> int:
        """The room that scoring needs after the prompt."""
        return 2 if self.tokens_after_space else 1

    def probabilities(
        self, first: Mapping[int, float], after_space: Mapping[int, float]
    ) -> dict[str, float]:
        """Takes log-probabilities. Those of the first tokens may be off by a shared constant."""

        def logprob(start: tuple[int, ...]) -> float:
            return first[start[0]] + sum(after_space[token] for token in start[1:])

        scores = {
            text: np.logaddexp.reduce([logprob(start) for start in starts])
            for text, starts in self._starts.items()
        }
        total = np.logaddexp.reduce(list(scores.values()))
        if not math.isfinite(total):
            raise UserFacingError(NOT_NUMBERS)
        return {text: math.exp(score - total) for text, score in scores.items()}
