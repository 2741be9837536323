"""Turns generated tokens into the answer's text, apart from any thinking and up to a stop text."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from telecine_server.inputs.tokenizer import THINKING_TAGS

_OPEN, _CLOSE = THINKING_TAGS


def ends_in_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the chat template has opened a thinking block for the model to go on with."""
    return _tail(tokenizer, prompt).endswith(_OPEN)


def ends_after_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the chat template has written an empty block, so that the model does not think."""
    return _tail(tokenizer, prompt).endswith(_CLOSE)


def _tail(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    tail: str = tokenizer.decode(prompt[-4:], skip_special_tokens=False)
    return tail.rstrip()


class AnswerText:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._open, self._close = tokenizer.token_to_id(_OPEN), tokenizer.token_to_id(_CLOSE)
        self._is_thinking = ends_in_thinking(tokenizer, prompt)
        self._stream = DecodeStream(skip_special_tokens=True)
        self._thoughts: list[str] = []
        self._started = False
        self.held = ""  # Text that the next token could make into a stop text.
        self.stopped = False

    @property
    def thinking(self) -> str:
        return "".join(self._thoughts).strip()

    def add(self, token: int) -> str:
        """The text that is now sure to be in the answer."""
        if token in (self._open, self._close) and not self._started:
            self._is_thinking = token == self._open
            return ""
        piece: str = self._stream.step(self._tokenizer, token) or ""
        if self._is_thinking:
            self._thoughts.append(piece)
            return ""
        # The space after a template's "Assistant:" is no part of the reply.
        text = self.held + (piece if self._started else piece.lstrip())
        self._started |= bool(text)
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)[1]]
        unsure = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        sure = next(unsure, len(text))
        self.held = text[sure:]
        return text[:sure]
