"""Turns messages into the processor's token ids, except that users' text is only ever text."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from telecine_server.errors import InvalidRequest
from telecine_server.inputs.tokenizer import THINKING_TAGS, GuardedTokenizer, any_of
from telecine_server.models.family import Family, Layout

THINKING = "enable_thinking"


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | Layout]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    # For each image and video, where its visual tokens go. Empty where vLLM expands the prompt.
    visual_positions: list[NDArray[np.intp]]
    length: int  # With what vLLM is expected to add.


class _Stretch(NamedTuple):
    """From a layout's first visual token through its last, which no text around it can change."""

    stand_in: str  # The layout's text, with one visual token in place of the stretch.
    token_ids: list[int]
    positions: NDArray[np.intp]


class PromptBuilder:
    def __init__(self, family: Family) -> None:
        self._family = family
        placeholders, template = family.placeholders.values(), str(family.processor.chat_template)
        self._guarded = GuardedTokenizer(family.tokenizer.backend_tokenizer, placeholders, template)
        self.tokenizer, self.encode = self._guarded.tokenizer, self._guarded.encode
        self._placeholders = any_of(placeholders)
        self._stretches = WeakKeyDictionary[Layout, _Stretch]()  # Once for a video's questions.
        # A name that transformers itself reads could make it fetch media or run another template.
        renderers = family.processor.apply_chat_template, family.tokenizer.apply_chat_template
        taken = {name for each in renderers for name in inspect.signature(each).parameters}
        taken |= {"messages", "conversations", *family.tokenizer.special_tokens_map}
        self.variables = set(re.findall(r"\w+", template)) - taken
        self.can_think = THINKING in self.variables or any(tag in template for tag in THINKING_TAGS)

    def build(self, turns: Sequence[Turn], variables: Mapping[str, Any] | None = None) -> Prompt:
        layouts = [part for turn in turns for part in turn.parts if isinstance(part, Layout)]
        text = self._render(turns, variables or {})
        if not self._family.placeholders:
            token_ids = self._guarded.encode_prompt(text)
            length = len(token_ids) + sum(max(layout.tokens - 1, 0) for layout in layouts)
            return Prompt(token_ids, [np.empty(0, np.intp) for _ in layouts], length)

        expected = [self._family.placeholders[layout.kind] for layout in layouts]
        if self._placeholders.findall(text) != expected:
            raise InvalidRequest("the model's chat template leaves out or moves an image or video")
        stretches = [self._stretch(layout) for layout in layouts]
        stand_ins = (stretch.stand_in for stretch in stretches)
        short = self._guarded.encode_prompt(self._placeholders.sub(lambda _: next(stand_ins), text))
        marks = [n for n, token in enumerate(short) if token in self._family.visual_token_ids]
        token_ids, positions, done = list[int](), [], 0
        # A blank layout, which measures the rest of a prompt, has no mark.
        for mark, stretch in zip(marks, (s for s in stretches if s.token_ids), strict=True):
            token_ids += short[done:mark]
            positions.append(stretch.positions + len(token_ids))
            token_ids += stretch.token_ids
            done = mark + 1
        token_ids += short[done:]
        return Prompt(token_ids, positions, len(token_ids))

    def _stretch(self, layout: Layout) -> _Stretch:
        if not layout.tokens:
            return _Stretch(layout.text, [], np.empty(0, np.intp))
        if (stretch := self._stretches.get(layout)) is None:
            text, visual = layout.text, self._family.visual_token_ids
            names = filter(None, map(self.tokenizer.id_to_token, visual))
            (name,) = {name for name in names if name in text}
            first, last = text.find(name), text.rfind(name)
            token_ids = self._guarded.encode_prompt(text[first:last] + name)
            positions = np.flatnonzero(np.isin(token_ids, visual))
            if len(positions) != layout.tokens:
                raise RuntimeError(f"it has {len(positions)} visual tokens, not {layout.tokens}")
            stretch = _Stretch(text[:first] + text[last:], token_ids, positions)
            self._stretches[layout] = stretch
        return stretch

    def _render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        if unknown := variables.keys() - self.variables:
            raise InvalidRequest(f"the model's chat template has no option {min(unknown)[:80]!r}")
        hide = self._guarded.hide
        conversation = [
            {"role": turn.role, "content": [c for part in turn.parts for c in self._content(part)]}
            for turn in turns
        ]
        hidden = {
            k: hide(value) if isinstance(value, str) else value for k, value in variables.items()
        }
        try:
            return self._family.render(conversation, hidden)
        except (TemplateError, TypeError) as error:
            reason = str(error).encode(errors="replace").decode()[:200]
            raise InvalidRequest(
                f"the model's chat template refuses the query: {reason}"
            ) from error

    def _content(self, part: str | Layout) -> list[dict[str, str]]:
        if isinstance(part, str):
            return [{"type": "text", "text": self._guarded.hide(part)}]
        return [{"type": "image"}] * part.as_images or [{"type": part.kind}]
