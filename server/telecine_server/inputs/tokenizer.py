"""Turns text into token ids, reading control tokens only where the chat template wrote them."""

import re
import secrets
from collections.abc import Iterable, Sequence

from tokenizers import AddedToken, Tokenizer

THINKING_TAGS = "<think>", "</think>"
# Text that arrives in UTF-8 cannot hold a surrogate, so surrogates are free to use as escapes.
_FIRST_SURROGATE = 0xD800
_TYPED = "\udfff"  # Goes before a thinking tag that a user typed, where that is a control token.


class GuardedTokenizer:
    """A model's tokenizer, under which no text from a user can become a control token.

    Users' text is escaped before the chat template renders it. `encode_prompt` then splits the
    prompt at the control tokens that remain, and unescapes and tokenises the text between them.
    """

    def __init__(self, original: Tokenizer, placeholders: Iterable[str], template: str) -> None:
        self.tokenizer = Tokenizer.from_str(original.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # This means as ordinary text.
        added = self.tokenizer.get_added_tokens_decoder().items()
        self._controls = {each.content: (number, each) for number, each in added if each.special}
        not_typed = f"(?!(?<={_TYPED})(?:{'|'.join(THINKING_TAGS)}))"
        self._control_runs = re.compile(rf"{not_typed}{any_of(self._controls).pattern}\1*")

        # Some tokenizers treat the start of a text differently. A dummy token goes before any
        # text that is not at the start of the prompt, and is dropped from its ids.
        self._dummy = secrets.token_hex(16)
        self._encoder = Tokenizer.from_str(self.tokenizer.to_str())
        self._encoder.encode_special_tokens = True
        self._encoder.add_tokens([AddedToken(self._dummy, normalized=False)])

        # Escaping each character that can open a control token also covers one typed across parts.
        guarded = [*self._controls, *placeholders]
        openers = sorted({text[0] for text in guarded})
        self._escapes = {ord(opener): _FIRST_SURROGATE + n for n, opener in enumerate(openers)}
        self._unescapes: dict[int, int | None] = {new: old for old, new in self._escapes.items()}
        self._unescapes[ord(_TYPED)] = None

        # A template looks for its own tags in the messages, for example to drop an earlier turn's
        # thinking. Those tags stay readable.
        self._readable_tags = {
            tag: _TYPED + tag if tag in self._controls else tag
            for tag in re.findall(r"</?\w+>", template)
            if tag in THINKING_TAGS or not any(tag in text or text in tag for text in guarded)
        }
        self._tags = any_of(self._readable_tags)

    def escape(self, typed: str) -> str:
        """Returns a user's text in a form that `encode_prompt` reads as ordinary text."""
        return "".join(
            self._readable_tags.get(piece) or piece.translate(self._escapes)
            for piece in self._tags.split(typed)
        )

    def encode(self, text: str) -> list[int]:
        """Tokenises ordinary text that follows other tokens."""
        return self._encode_all([self._dummy + text])[0][1:]

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenises a rendered prompt, in which users' text has been escaped."""
        pieces: list[str] = []  # The text before each run of a control token, and after the last.
        runs: list[list[int]] = []
        done, strips_next = 0, False
        for run in self._control_runs.finditer(text):
            token_id, control = self._controls[run[1]]
            piece = text[done : run.start()]
            piece = piece.lstrip() if strips_next else piece
            pieces.append(piece.rstrip() if control.lstrip else piece)
            runs.append([token_id] * (len(run[0]) // len(run[1])))
            done, strips_next = run.end(), control.rstrip
        pieces.append(text[done:].lstrip() if strips_next else text[done:])
        first, *others = (piece.translate(self._unescapes) for piece in pieces)
        token_ids, *encoded = self._encode_all([first, *(self._dummy + each for each in others)])
        for controls, following in zip(runs, encoded, strict=True):
            token_ids += controls + following[1:]
        return token_ids

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        # The batch form releases the GIL, which matters for long text.
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that captures the longest of the texts. With none, it never matches."""
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def ends_in_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the chat template has opened a thinking block for the model to go on with."""
    return _tail(tokenizer, prompt).endswith(THINKING_TAGS[0])


def ends_after_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the chat template has written an empty block, so that the model does not think."""
    return _tail(tokenizer, prompt).endswith(THINKING_TAGS[1])


def _tail(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    tail: str = tokenizer.decode(prompt[-4:], skip_special_tokens=False)
    return tail.rstrip()
