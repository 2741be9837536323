"""Text to token ids, with control tokens read only where the chat template wrote them."""

import re
import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

THINKING_TAGS = "<think>", "</think>"
# Text that arrives in UTF-8 cannot hold a surrogate, so these are free to use as marks.
_FIRST_SURROGATE = 0xD800
_TYPED = "\udfff"  # Goes before a thinking tag that a user typed, where that is a control token.


class GuardedTokenizer:
    def __init__(self, original: Tokenizer, also_hidden: Iterable[str], template: str) -> None:
        self.tokenizer = Tokenizer.from_str(original.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # As ordinary text, that is.
        added = self.tokenizer.get_added_tokens_decoder().items()
        self._controls = {each.content: (number, each) for number, each in added if each.special}
        not_typed = f"(?!(?<={_TYPED})(?:{'|'.join(THINKING_TAGS)}))"
        self._runs = re.compile(rf"{not_typed}{any_of(self._controls).pattern}\1*")
        # Some tokenizers treat the very start of a text apart. This stands in for what came before.
        self._before = secrets.token_hex(16)
        self._encoder = Tokenizer.from_str(self.tokenizer.to_str())
        self._encoder.encode_special_tokens = True
        self._encoder.add_tokens([AddedToken(self._before, normalized=False)])
        # Hiding each character that can open a control token also covers one typed across parts.
        guarded = [*self._controls, *also_hidden]
        openers = sorted({text[0] for text in guarded})
        self._hide = {ord(opener): _FIRST_SURROGATE + n for n, opener in enumerate(openers)}
        self._show = {mark: opener for opener, mark in self._hide.items()} | {ord(_TYPED): ""}
        # A template looks for its tags in the messages, as to drop an earlier turn's thinking.
        self._visible = {
            tag: _TYPED + tag if tag in self._controls else tag
            for tag in re.findall(r"</?\w+>", template)
            if tag in THINKING_TAGS or not any(tag in text or text in tag for text in guarded)
        }
        self._tags = any_of(self._visible)

    def hide(self, typed: str) -> str:
        """A user's text, in a form that `encode_prompt` reads as ordinary text."""
        pieces = self._tags.split(typed)
        return "".join(self._visible.get(piece) or piece.translate(self._hide) for piece in pieces)

    def encode(self, text: str) -> list[int]:
        """As ordinary text that follows other tokens."""
        return self._encode_all([self._before + text])[0][1:]

    def encode_prompt(self, text: str) -> list[int]:
        pieces, runs, done = [], list[list[int]](), 0
        strips_next = False
        for run in self._runs.finditer(text):
            number, control = self._controls[run[1]]
            piece = text[done : run.start()]
            piece = piece.lstrip() if strips_next else piece
            pieces.append(piece.rstrip() if control.lstrip else piece)
            runs.append([number] * (len(run[0]) // len(run[1])))
            done, strips_next = run.end(), control.rstrip
        pieces.append(text[done:].lstrip() if strips_next else text[done:])
        first, *others = (piece.translate(self._show) for piece in pieces)
        token_ids, *encoded = self._encode_all([first, *(self._before + each for each in others)])
        for controls, following in zip(runs, encoded, strict=True):
            token_ids += controls + following[1:]
        return token_ids

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        # The batch form releases the GIL, which matters for long text.
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
