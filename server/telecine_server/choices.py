"""The probability that a reply starts with each choice, with or without a leading space."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from telecine_server.errors import InvalidRequest, UserFacingError
from telecine_server.limits import MAX_CHOICES

NOT_NUMBERS = "the model's scores are not numbers: try --dtype bfloat16 or float32"


class Choices:
    """A choice's spaced form is usually one token, " B". For a digit it is two, " " and "2"."""

    def __init__(self, texts: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        if not 2 <= len(texts) <= MAX_CHOICES:
            raise InvalidRequest(f"choices must number from 2 to {MAX_CHOICES}, not {len(texts)}")
        if not all(text.strip() for text in texts):
            raise InvalidRequest("a choice is blank")
        self.texts = list(texts)
        (self.space,) = encode(" ")
        self._starts: list[list[tuple[int, ...]]] = []
        owners: dict[tuple[int, ...], str] = {}
        for text in texts:
            forms = encode(text.strip()), encode(f" {text.strip()}")
            starts = list({tuple(ids[:2] if ids[0] == self.space else ids[:1]) for ids in forms})
            for start in starts:
                if start in owners:
                    raise InvalidRequest(
                        f"the choices {owners[start][:80]!r} and {text[:80]!r} start with the same "
                        "token: label them with letters, and choose among the letters"
                    )
                owners[start] = text
            self._starts.append(starts)
        self.first_tokens = sorted({start[0] for start in owners})
        self.tokens_after_space = sorted({start[1] for start in owners if len(start) > 1})

    def probabilities(
        self, first: Mapping[int, float], after_space: Mapping[int, float]
    ) -> list[float]:
        """From log-probabilities. Those of the first tokens may be off by a shared constant."""
        scores = np.array(
            [
                np.logaddexp.reduce(
                    [first[head] + sum(after_space[t] for t in rest) for head, *rest in starts]
                )
                for starts in self._starts
            ]
        )
        if not math.isfinite(total := np.logaddexp.reduce(scores)):
            raise UserFacingError(NOT_NUMBERS)
        return [math.exp(score - total) for score in scores]
