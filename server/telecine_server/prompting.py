"""From a query to a prompt that fits the model's context, before anything is decoded."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from telecine_proto import pb
from telecine_server.answer_text import ends_after_thinking, ends_in_thinking
from telecine_server.errors import InvalidRequest, UserFacingError
from telecine_server.inputs.context_budget import what_would_fit
from telecine_server.inputs.media_store import MediaStore
from telecine_server.inputs.planner import Plan, Planner
from telecine_server.inputs.prompt import THINKING, Prompt, PromptBuilder, Turn
from telecine_server.limits import DEFAULT_MAX_TOKENS, THINKING_MAX_TOKENS
from telecine_server.models.family import Layout
from telecine_server.validation import ROLES, template_options

_CHARACTERS_PER_TOKEN = 8  # Twice what prose has.
_SHORT_ANSWER = 16  # Advice leaves room for this many tokens, or for max_tokens if that is given.


class Prompter:
    def __init__(
        self, media: MediaStore, planner: Planner, builder: PromptBuilder, max_model_len: int
    ) -> None:
        self._media, self._planner, self.builder = media, planner, builder
        self._max_model_len = max_model_len

    async def plan_video(self, video: pb.Video, held: AsyncExitStack) -> Plan:
        file = await held.enter_async_context(self._media.open(video.media))
        return await self._planner.video(file, video)

    async def prompt(
        self, query: pb.Query, answer_tokens: int, held: AsyncExitStack
    ) -> tuple[list[Plan], Prompt]:
        """The query's files stay open in `held`."""
        await self._refuse_far_too_much_text(query)
        variables, plans = self._variables(query), await self._plans(query, held)
        if (visual := sum(plan.layout.tokens for plan in plans)) >= self._max_model_len:
            raise await asyncio.to_thread(self._too_long, f"over {visual}", query, plans)
        turns = _turns(query, [plan.layout for plan in plans])
        prompt = await asyncio.to_thread(self.builder.build, turns, variables)
        if prompt.length + answer_tokens > self._max_model_len:
            raise await asyncio.to_thread(self._too_long, str(prompt.length), query, plans)
        is_thinking = ends_in_thinking(self.builder.tokenizer, prompt.token_ids)
        if is_thinking and _thinking(query) is False:
            raise InvalidRequest(
                "this model always thinks first, so it takes no choices, and thinking cannot be off"
            )
        if query.thinking and not is_thinking and THINKING not in variables:
            raise InvalidRequest("thinking is on, and this model's chat template has no such mode")
        return plans, prompt

    def max_tokens(self, query: pb.Query, prompt: Prompt) -> int:
        """The query's, or a default that leaves room for any thinking."""
        # Some models open the block themselves, so the prompt need not end in one.
        may_think = (
            self.builder.can_think
            and _thinking(query) is not False
            and not ends_after_thinking(self.builder.tokenizer, prompt.token_ids)
        )
        return query.max_tokens or (THINKING_MAX_TOKENS if may_think else DEFAULT_MAX_TOKENS)

    async def _refuse_far_too_much_text(self, query: pb.Query) -> None:
        """By its start alone, since tokenising megabytes would take seconds and much memory."""
        text = "".join(part.text for message in query.messages for part in message.parts)
        if len(text) > (enough := _CHARACTERS_PER_TOKEN * self._max_model_len):
            tokens = len(await asyncio.to_thread(self.builder.encode, text[:enough]))
            if tokens > self._max_model_len:
                raise self._too_long(f"over {tokens}", query, [])

    def _variables(self, query: pb.Query) -> dict[str, Any]:
        variables = template_options(query)
        if (thinking := _thinking(query)) is not None and THINKING in self.builder.variables:
            variables[THINKING] = thinking
        return variables

    async def _plans(self, query: pb.Query, held: AsyncExitStack) -> list[Plan]:
        plans: list[Plan] = []
        for part in _media_parts(query):
            # Stop here, so that far too many layouts are never made.
            if (visual := sum(plan.layout.tokens for plan in plans)) >= self._max_model_len:
                raise self._too_long(f"over {visual}", query, [])
            with naming_media(len(plans), query):
                if part.HasField("image"):
                    file = await held.enter_async_context(self._media.open(part.image))
                    plans.append(await self._planner.image(file))
                else:
                    plans.append(await self.plan_video(part.video, held))
        return plans

    def _too_long(self, tokens: str, query: pb.Query, plans: list[Plan]) -> InvalidRequest:
        advice = " or ".join(self._advice(query, plans))
        return InvalidRequest(
            f"the prompt is too long: it has {tokens} tokens, and the model's context holds "
            f"{self._max_model_len} with the answer. "
            + (
                f"It would fit with {advice}"
                if advice
                else "Use fewer frames or images, or less text"
            )
        )

    def _advice(self, query: pb.Query, plans: list[Plan]) -> list[str]:
        largest = max(plans, key=lambda plan: plan.layout.tokens, default=None)
        if not largest or not (video := largest.video):
            return []
        blank = replace(
            largest.layout, text="", tokens=0, as_images=min(largest.layout.as_images, 1)
        )
        layouts = [blank if plan is largest else plan.layout for plan in plans]
        rest = self.builder.build(_turns(query, layouts), self._variables(query)).length
        answer = min(query.max_tokens or _SHORT_ANSWER, self._max_model_len // 4)
        room = self._max_model_len - rest - max(answer, 2)
        length = partial(self._planner.length, video.index)
        return what_would_fit(video.sampling, video.frames, length, room)


def _thinking(query: pb.Query) -> bool | None:
    if query.HasField("thinking"):
        return query.thinking
    return False if query.choices else None


def _media_parts(query: pb.Query) -> list[pb.Part]:
    return [part for each in query.messages for part in each.parts if not part.HasField("text")]


def _turns(query: pb.Query, layouts: list[Layout]) -> list[Turn]:
    remaining = iter(layouts)
    return [
        Turn(
            ROLES[message.role],
            [part.text if part.HasField("text") else next(remaining) for part in message.parts],
        )
        for message in query.messages
    ]


@contextmanager
def naming_media(position: int, query: pb.Query) -> Iterator[None]:
    """Says which image or video failed, when a query has several."""
    try:
        yield
    except UserFacingError as error:
        if (count := len(_media_parts(query))) == 1:
            raise
        raise type(error)(f"image or video {position + 1} of {count}: {error}") from error
