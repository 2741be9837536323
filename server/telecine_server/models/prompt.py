"""Turns messages into the processor's token ids, except that users' text is only ever text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from telecine_server.models.family import Family, Layout

# Text that arrives in UTF-8 cannot hold a surrogate, so these are free to use as marks.
_FIRST_SURROGATE = 0xD800


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | Layout]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    # For each image and video, where its visual tokens go.
    visual_positions: list[NDArray[np.intp]]


class PromptBuilder:
    def __init__(self, family: Family) -> None:
        self._family = family
        self.tokenizer = Tokenizer.from_str(family.processor.tokenizer.backend_tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # As ordinary text, that is.
        added = self.tokenizer.get_added_tokens_decoder().items()
        self._control_ids = {token.content: number for number, token in added if token.special}
        self._controls = _any_of(list(self._control_ids))
        self._placeholders = _any_of(list(family.placeholders.values()))
        # Hiding each character that can open a control token also covers one typed across parts.
        openers = sorted({text[0] for text in (*self._control_ids, *family.placeholders.values())})
        self._hide = {ord(opener): _FIRST_SURROGATE + n for n, opener in enumerate(openers)}
        self._show = {mark: opener for opener, mark in self._hide.items()}

    def build(self, turns: Sequence[Turn]) -> Prompt:
        layouts = [part for turn in turns for part in turn.parts if isinstance(part, Layout)]
        conversation = [
            {"role": turn.role, "content": [self._content(part) for part in turn.parts]}
            for turn in turns
        ]
        text = self._family.processor.apply_chat_template(
            conversation, add_generation_prompt=True, processor_kwargs={"do_sample_frames": False}
        )
        expansions = (layout.text for layout in layouts)
        text = self._placeholders.sub(lambda _: next(expansions), text)

        token_ids = []
        for number, piece in enumerate(self._controls.split(text)):
            if number % 2:
                token_ids.append(self._control_ids[piece])
            elif piece:
                token_ids += self.encode(piece.translate(self._show))

        positions = np.flatnonzero(np.array(token_ids) == self._family.visual_token_id)
        ends = np.cumsum([0, *(layout.tokens for layout in layouts)])
        if len(positions) != ends[-1]:
            raise RuntimeError(f"the prompt has {len(positions)} visual tokens, not {ends[-1]}")
        return Prompt(token_ids, np.split(positions, ends)[1:-1])

    def encode(self, text: str) -> list[int]:
        # The batch form releases the GIL, which matters for long text.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _content(self, part: str | Layout) -> dict[str, str]:
        if isinstance(part, Layout):
            return {"type": part.kind}
        return {"type": "text", "text": part.translate(self._hide)}


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})")
