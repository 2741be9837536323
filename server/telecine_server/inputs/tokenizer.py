"""Turns text into token ids, reading control tokens only where the chat template wrote them."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence

from tokenizers import AddedToken, Tokenizer

THINKING_TAGS = "<think>", "</think>"
# Text that arrives in UTF-8 cannot hold a surrogate, so surrogates are free to use as escapes.
_FIRST_SURROGATE = 0xD800
# Many control tokens, such as <tool_call>, are not marked special. They open with punctuation and
# have a name. Other added tokens are vocabulary: words, runs of spaces, and Gemma's HTML tags.
_MARKUP = re.compile(r"[^\w\s▁].*\w", re.DOTALL)
_HTML = re.compile(
    r"</?([abisu]|h[1-6]|t[dhr]|table|thead|tbody|tfoot|caption|blockquote|strong|em|su[bp]|code"
    r"|html|body|span|div|[ou]l|li|iframe|footer)>"
)
_COUNTED_CHARACTERS = 2**16
_TOKENS_PER_CUT = 64  # More than a cut through a word or a control token adds.
_BYTES_PER_TOKEN = 4  # As in prose.


class TooManyTokens(Exception):
    """Raised for text that is over a limit by the count of only a part of it."""

    def __init__(self, counted: int) -> None:
        super().__init__(f"over {counted} tokens")
        self.counted = counted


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
        self._controls = {
            each.content: (number, each)
            for number, each in self.tokenizer.get_added_tokens_decoder().items()
            if _is_control(each, template)
        }
        self._control_runs = re.compile(rf"{any_of(self._controls).pattern}\1*")

        # In this copy every control token is special, and so is read as ordinary text.
        settings = json.loads(self.tokenizer.to_str())
        for each in settings["added_tokens"]:
            each["special"] = each["content"] in self._controls
        self._encoder = Tokenizer.from_str(json.dumps(settings))
        self._encoder.encode_special_tokens = True
        # Some tokenizers treat the start of a text differently. A dummy token goes before any
        # text that is not at the start of the prompt, and is dropped from its ids.
        self._dummy = secrets.token_hex(16)
        self._encoder.add_tokens([AddedToken(self._dummy, normalized=False)])

        # Escaping each character that can open a control token also covers one typed across parts,
        # and hides it from a template that looks for its own tags in the messages.
        openers = sorted({text[0] for text in (*self._controls, *placeholders)})
        self._escapes = {ord(opener): _FIRST_SURROGATE + n for n, opener in enumerate(openers)}
        self._unescapes = {new: old for old, new in self._escapes.items()}

    def escape(self, typed: str) -> str:
        """Returns a user's text in a form that `encode_prompt` reads as ordinary text."""
        return typed.translate(self._escapes)

    def escape_around_thinking(self, typed: str) -> str:
        """As `escape`, but leaves the two tags of a thinking block that opens the text."""
        start, end = THINKING_TAGS
        before, _, rest = typed.partition(start)
        thought, closed, answer = rest.partition(end)
        if before.strip() or not closed:
            return self.escape(typed)
        return before + start + self.escape(thought) + end + self.escape(answer)

    def encode(self, text: str) -> list[int]:
        """Tokenises ordinary text that follows other tokens."""
        return self._encode_all([self._dummy + text])[0][1:]

    def check_length(self, text: str, limit: int) -> None:
        """Raises TooManyTokens for a rendered prompt that is surely over the limit.

        Tokenising megabytes takes seconds and much memory, so this counts a piece at a time, and
        stops early. Text that is short enough to tokenise whole is left for the exact count.
        """
        if len(text.encode(errors="replace")) <= max(_BYTES_PER_TOKEN * limit, _COUNTED_CHARACTERS):
            return
        counted = 0
        for start in range(0, len(text), _COUNTED_CHARACTERS):
            piece = text[start : start + _COUNTED_CHARACTERS]
            counted += len(self.encode_prompt(piece)) - _TOKENS_PER_CUT
            if counted > limit:
                raise TooManyTokens(counted)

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


def _is_control(token: AddedToken, template: str) -> bool:
    is_vocabulary = _HTML.fullmatch(token.content) and token.content not in template
    return token.special or bool(_MARKUP.match(token.content) and not is_vocabulary)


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
