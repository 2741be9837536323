"""Converts between telecine's types and OpenAI's chat completions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from telecine.errors import RequestError
from telecine.types import Answer, MediaReceipt, Query, Receipt

_MOST_LOGPROBS = 20
_NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "presence_penalty": 0, "repetition_penalty": 1}


class _Token(BaseModel):
    token: str
    logprob: float
    top_logprobs: list["_Token"] | None = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class Completion(BaseModel):
    """Only what is needed, because compatible servers leave out and add much else."""

    model: str | None = None
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def request_fields(query: Query, length_field: str, takes_template: bool) -> dict[str, Any]:
    """Neutral settings are left out, since hosted APIs refuse fields that they do not know."""
    fields: dict[str, Any] = {length_field: query.max_tokens, "temperature": query.temperature}
    for name, neutral in _NEUTRAL.items():
        # vLLM and SGLang would fill a missing one from the checkpoint's generation_config.json.
        if takes_template or getattr(query, name) != neutral:
            fields[name] = getattr(query, name)
    if takes_template and not query.top_k:
        fields["top_k"] = -1
    fields |= {"seed": query.seed, "stop": list(query.stop) or None}
    if query.choices:
        fields |= {length_field: 1, "logprobs": True, "top_logprobs": _MOST_LOGPROBS}
    if takes_template or query.thinking or query.template_options:
        thinking = {"enable_thinking": bool(query.thinking)}
        fields["chat_template_kwargs"] = thinking | dict(query.template_options)
    return fields


def to_answer(
    completion: Completion,
    choices: Sequence[str],
    media: list[MediaReceipt],
    stage_seconds: dict[str, float],
) -> Answer:
    reply, usage = completion.choices[0], completion.usage or _Usage()
    text = reply.message.content or reply.message.refusal or ""
    if probabilities := _choice_probabilities(reply, choices) if choices else {}:
        text = max(probabilities, key=probabilities.__getitem__)
    receipt = Receipt(
        prompt_tokens=usage.prompt_tokens or 0,
        cached_prompt_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens or 0,
        generated_tokens=usage.completion_tokens or 0,
        media=media,
        stage_seconds=stage_seconds,
        sampler="",
        prompt_token_ids=[],
    )
    return Answer(
        text=text,
        finish_reason="length" if reply.finish_reason == "length" and not choices else "stop",
        choice_probabilities=dict(probabilities),
        receipt=receipt,
        thinking=reply.message.reasoning or reply.message.reasoning_content or "",
    )


def _choice_probabilities(reply: _Choice, choices: Sequence[str]) -> Mapping[str, float]:
    tokens = reply.logprobs and reply.logprobs.content
    if not (tokens and tokens[0].top_logprobs):
        raise RequestError("UNIMPLEMENTED", "the endpoint gives no log-probabilities for --choices")
    weights = dict.fromkeys(choices, 0.0)
    for token in tokens[0].top_logprobs:
        if (choice := token.token.removeprefix(" ")) in weights:
            weights[choice] += math.exp(token.logprob)
    if not (total := sum(weights.values())):
        raise RequestError("OUT_OF_RANGE", "no choice is among the endpoint's likeliest tokens")
    return {choice: weight / total for choice, weight in weights.items()}
