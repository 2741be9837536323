"""Turns generated tokens into the answer's text, apart from any thinking and up to a stop text."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from telecine_server.inputs.tokenizer import THINKING_TAGS, ends_in_thinking


class IncrementalDetokenizer:
    """Decodes one answer a token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._think_start, self._think_end = map(tokenizer.token_to_id, THINKING_TAGS)
        self._is_thinking = ends_in_thinking(tokenizer, prompt)
        self._stream = DecodeStream(skip_special_tokens=True)
        self._thoughts: list[str] = []
        self._has_text = False
        self.pending = ""  # Text that later tokens could make into a stop text.
        self.stopped = False

    @property
    def thinking(self) -> str:
        return "".join(self._thoughts).strip()

    def add(self, token: int) -> str:
        """Returns the new text that is now sure to be in the answer."""
        if token in (self._think_start, self._think_end) and not self._has_text:
            self._is_thinking = token == self._think_start
            return ""
        piece: str = self._stream.step(self._tokenizer, token) or ""
        if self._is_thinking:
            self._thoughts.append(piece)
            return ""
        if not self._has_text:
            piece = piece.lstrip()  # The space after a template's "Assistant:" is not the answer's.
            self._has_text = bool(piece)
        text = self.pending + piece
        stop_at = self._first_stop(text)
        if stop_at is not None:
            self.stopped, self.pending = True, ""
            return text[:stop_at]
        sure = self._possible_stop(text)
        self.pending = text[sure:]
        return text[:sure]

    def _first_stop(self, text: str) -> int | None:
        """Returns the start of the stop text that ends first, if the text has one."""
        matches = [
            (text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text
        ]
        if not matches:
            return None
        _, start = min(matches)
        return start

    def _possible_stop(self, text: str) -> int:
        """Returns where an unfinished stop text may start, or else the text's length."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
