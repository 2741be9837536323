"""Turns messages into the token ids that the model's processor would give.

The one difference is that users' text is only ever text. A prompt is made in two steps: a draft
from the planned layouts, whose length is an upper bound, and the prompt itself after encoding.
"""

import asyncio
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from telecine_server.config import DEFAULT_MAX_TOKENS, THINKING_MAX_TOKENS
from telecine_server.core import THINKING_OPTION, MediaLayout, Modality, Request
from telecine_server.errors import InvalidRequest
from telecine_server.inputs.tokenizer import (
    THINKING_TAGS,
    GuardedTokenizer,
    any_of,
    ends_after_thinking,
    ends_in_thinking,
)
from telecine_server.models.adapter import ChatTemplate

type EmbedPositions = Mapping[Modality, NDArray[np.intp]]


class PlaceholderSpan(NamedTuple):
    """A layout's tokens from its first embedding through its last, which no other text changes."""

    collapsed_text: str  # The layout's text, with one marker token in place of the span.
    token_ids: list[int]
    embed_positions: EmbedPositions  # Within the span.


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    # Where each image's or video's embeddings go. They are empty where vLLM expands the prompt.
    embed_positions: list[EmbedPositions]


@dataclass(frozen=True)
class PromptDraft:
    """A tokenised conversation in which each image or video is still one marker token."""

    request: Request
    layouts: Sequence[MediaLayout]
    token_ids: list[int]
    length: int  # With every layout expanded, by telecine or by vLLM.


class PromptBuilder:
    """Applies one model's chat template and tokenizer."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        processor, placeholders = template.processor, template.placeholders.values()
        source = str(processor.chat_template)
        self._guarded = GuardedTokenizer(template.tokenizer.backend_tokenizer, placeholders, source)
        self.tokenizer, self.encode = self._guarded.tokenizer, self._guarded.encode
        self._placeholders = any_of(placeholders)
        self._marker_ids = set(template.embed_token_ids.values())
        # A video's questions share its layout, and so its span.
        self._spans = WeakKeyDictionary[MediaLayout, PlaceholderSpan]()
        # A name that transformers itself reads could make it fetch media or run another template.
        renderers = processor.apply_chat_template, template.tokenizer.apply_chat_template
        reserved = {name for each in renderers for name in inspect.signature(each).parameters}
        reserved |= {"messages", "conversations", *template.tokenizer.special_tokens_map}
        self.variables = set(re.findall(r"\w+", source)) - reserved
        has_thinking_tags = any(tag in source for tag in THINKING_TAGS)
        self._can_think = THINKING_OPTION in self.variables or has_thinking_tags
        self._reads_thinking = has_thinking_tags and _reads_earlier_thinking(template)

    def draft(
        self, request: Request, layouts: Sequence[MediaLayout], limit: int | None = None
    ) -> PromptDraft:
        """Renders and tokenises the request, given a layout for each of its images and videos.

        Text that is far over `limit` raises TooManyTokens before all of it is tokenised.
        """
        text = self._render(request, layouts)
        if self._template.placeholders:
            expected = [self._template.placeholders[layout.kind] for layout in layouts]
            if self._placeholders.findall(text) != expected:
                raise InvalidRequest(
                    "the model's chat template leaves out or moves an image or video"
                )
            spans = [self._span(layout) for layout in layouts]
            collapsed = (span.collapsed_text for span in spans)
            text = self._placeholders.sub(lambda _: next(collapsed), text)
            sizes = [len(span.token_ids) for span in spans]
        else:
            sizes = [layout.num_tokens for layout in layouts]
        if limit:
            self._guarded.check_length(text, limit)
        token_ids = self._guarded.encode_prompt(text)
        length = len(token_ids) + sum(max(size - 1, 0) for size in sizes)
        return PromptDraft(request, layouts, token_ids, length)

    async def finish(self, draft: PromptDraft, layouts: Sequence[MediaLayout]) -> Prompt:
        """Returns the prompt for the layouts as encoded, which may be shorter than planned."""
        if list(layouts) != list(draft.layouts):
            bound = draft.length
            draft = await asyncio.to_thread(self.draft, draft.request, layouts)
            if draft.length > bound:
                raise RuntimeError(f"planned at most {bound} prompt tokens, made {draft.length}")
        return self.expand(draft)

    def expand(self, draft: PromptDraft) -> Prompt:
        """Replaces each marker with its layout's span."""
        if not self._template.placeholders or not draft.layouts:
            return Prompt(draft.token_ids, [{} for _ in draft.layouts])
        markers = [n for n, token in enumerate(draft.token_ids) if token in self._marker_ids]
        token_ids: list[int] = []
        embed_positions: list[EmbedPositions] = []
        copied = 0
        for marker, layout in zip(markers, draft.layouts, strict=True):
            span = self._span(layout)
            token_ids += draft.token_ids[copied:marker]
            offset = len(token_ids)
            embed_positions.append({name: at + offset for name, at in span.embed_positions.items()})
            token_ids += span.token_ids
            copied = marker + 1
        token_ids += draft.token_ids[copied:]
        return Prompt(token_ids, embed_positions)

    def check_thinking(self, draft: PromptDraft) -> None:
        """Refuses a request whose `thinking` the chat template cannot honour."""
        is_thinking = ends_in_thinking(self.tokenizer, draft.token_ids)
        if is_thinking and _thinking(draft.request) is False:
            raise InvalidRequest(
                "this model always thinks first, so it takes no choices, and thinking cannot be off"
            )
        if draft.request.thinking and not is_thinking and THINKING_OPTION not in self.variables:
            raise InvalidRequest("thinking is on, and this model's chat template has no such mode")

    def max_tokens(self, draft: PromptDraft) -> int:
        """Returns the request's limit, or a default that leaves room for any thinking."""
        if draft.request.max_tokens:
            return draft.request.max_tokens
        # Some models open the thinking block themselves, so the prompt need not end in one.
        may_think = (
            self._can_think
            and _thinking(draft.request) is not False
            and not ends_after_thinking(self.tokenizer, draft.token_ids)
        )
        return THINKING_MAX_TOKENS if may_think else DEFAULT_MAX_TOKENS

    def _span(self, layout: MediaLayout) -> PlaceholderSpan:
        if not layout.num_tokens:  # A blank layout serves to measure the rest of a prompt.
            return PlaceholderSpan(layout.text, [], {})
        if layout not in self._spans:
            self._spans[layout] = self._tokenize_span(layout)
        return self._spans[layout]

    def _tokenize_span(self, layout: MediaLayout) -> PlaceholderSpan:
        embed_ids = {name: self._template.embed_token_ids[name] for name in layout.token_counts}
        names: list[str] = self._template.tokenizer.convert_ids_to_tokens([*embed_ids.values()])
        text = layout.text
        start = min(text.index(name) for name in names)
        end = max(text.rindex(name) + len(name) for name in names)
        token_ids = self._guarded.encode_prompt(text[start:end])
        array = np.array(token_ids)
        positions = {name: np.flatnonzero(array == each) for name, each in embed_ids.items()}
        for name, count in layout.token_counts.items():
            if len(positions[name]) != count:
                raise RuntimeError(f"it has {len(positions[name])} {name} tokens, not {count}")
        return PlaceholderSpan(text[:start] + names[0] + text[end:], token_ids, positions)

    def _render(self, request: Request, layouts: Sequence[MediaLayout]) -> str:
        variables, remaining = self._template_variables(request), iter(layouts)
        conversation = []
        for message in request.messages:
            content: list[dict[str, str]] = []
            for part in message.parts:
                if isinstance(part, str):
                    escape = self._guarded.escape
                    if self._reads_thinking and message.role == "assistant" and not content:
                        escape = self._guarded.escape_around_thinking
                    content.append({"type": "text", "text": escape(part)})
                elif (layout := next(remaining)).as_images:
                    content += [{"type": "image"}] * layout.as_images
                else:
                    content.append({"type": layout.kind})
            conversation.append({"role": message.role, "content": content})
        try:
            return self._template.render(conversation, variables)
        except (TemplateError, TypeError) as error:
            reason = str(error).encode(errors="replace").decode()[:200]
            raise InvalidRequest(
                f"the model's chat template refuses the query: {reason}"
            ) from error

    def _template_variables(self, request: Request) -> dict[str, Any]:
        if unknown := request.template_options.keys() - self.variables:
            raise InvalidRequest(f"the model's chat template has no option {min(unknown)[:80]!r}")
        variables = {
            name: self._guarded.escape(value) if isinstance(value, str) else value
            for name, value in request.template_options.items()
        }
        thinking = _thinking(request)
        if thinking is not None and THINKING_OPTION in self.variables:
            variables[THINKING_OPTION] = thinking
        return variables


def _reads_earlier_thinking(template: ChatTemplate) -> bool:
    """Whether the template takes the thinking block out of an earlier turn, to drop or keep it."""
    reply = "{}Thought.{}Answer.".format(*THINKING_TAGS)
    turns = ("user", "Question."), ("assistant", reply), ("user", "Question.")
    conversation = [
        {"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns
    ]
    try:
        return reply not in template.render(conversation, {})
    except (TemplateError, TypeError):
        return False


def _thinking(request: Request) -> bool | None:
    """A choice is read from the first token, so with choices an unset `thinking` means off."""
    if request.thinking is None and request.choices:
        return False
    return request.thinking
