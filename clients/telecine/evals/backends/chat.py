"""Converts between telecine's types and OpenAI's chat completions."""

import math
from collections.abc import Sequence
from typing import Any, cast

from openai.types.chat import (
    ChatCompletion,
    ChatCompletionContentPartParam,
    ChatCompletionMessageParam,
)
from openai.types.chat.chat_completion import Choice
from pydantic import TypeAdapter

from telecine.errors import RequestError
from telecine.evals.backends.breaker import FilteredError
from telecine.evals.images import data_url
from telecine.types import QUERY_DEFAULTS, Answer, MediaReceipt, Query, Receipt

_MAX_TOP_LOGPROBS = 20
# A Query's sampling options are those that default to a number. vLLM's API has the same names.
_SAMPLING_DEFAULTS = {
    name: default for name, default in QUERY_DEFAULTS.items() if type(default) in (int, float)
}
_STRING, _INTEGER = TypeAdapter(str), TypeAdapter(int)


def encode_message(role: str, parts: Sequence[str | bytes]) -> ChatCompletionMessageParam:
    """Builds a message from texts and image files."""
    content: str | list[ChatCompletionContentPartParam]
    if len(parts) == 1 and isinstance(parts[0], str):
        content = parts[0]  # A text-only model's chat template may take nothing but a string.
    else:
        content = [_encode_part(part) for part in parts]
    return cast(ChatCompletionMessageParam, {"role": role, "content": content})


def _encode_part(part: str | bytes) -> ChatCompletionContentPartParam:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def encode_options(query: Query, length_field: str, is_vllm_like: bool) -> dict[str, Any]:
    """Returns a request's fields other than the model and messages. None means "leave it out".

    Hosted APIs refuse fields that they do not know, so they get only the options that were
    changed. vLLM and SGLang get all, or would fill them from the model's generation_config.json.
    """
    fields: dict[str, Any] = {length_field: query.max_tokens, "temperature": query.temperature}
    for name, default in _SAMPLING_DEFAULTS.items():
        if is_vllm_like or getattr(query, name) != default:
            fields[name] = getattr(query, name)
    if is_vllm_like and not query.top_k:
        fields["top_k"] = -1
    fields |= {"seed": query.seed, "stop": list(query.stop) or None}
    if query.choices:
        fields |= {length_field: 1, "logprobs": True, "top_logprobs": _MAX_TOP_LOGPROBS}
    if is_vllm_like or query.thinking or query.template_options:
        thinking = {"enable_thinking": bool(query.thinking)}
        fields["chat_template_kwargs"] = thinking | dict(query.template_options)
    return fields


def decode_completion(
    reply: Any, choices: Sequence[str], media: list[MediaReceipt], stage_seconds: dict[str, float]
) -> tuple[Answer, str]:
    """Returns a JSON reply's answer, and the model that it names. A bad one raises ValueError."""
    try:
        # Compatible servers leave out much of OpenAI's schema, so only what is read is validated.
        completion = ChatCompletion.model_construct(**reply)
        answer = _decode_answer(completion, choices, media, stage_seconds)
        return answer, _string(completion.model)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("not a chat completion") from error


def _decode_answer(
    completion: ChatCompletion,
    choices: Sequence[str],
    media: list[MediaReceipt],
    stage_seconds: dict[str, float],
) -> Answer:
    choice = completion.choices[0]
    reason = _string(choice.finish_reason)
    if reason.startswith("content_filter"):  # Gemini adds the cause, after a colon.
        raise FilteredError("the endpoint's content filter withheld the answer")
    if reason == "error":
        raise RequestError("UNKNOWN", "the endpoint failed part-way through the answer")
    text = thinking = ""
    if choice.message:
        text = _string(choice.message.content or choice.message.refusal)
        extra = choice.message.model_extra or {}
        thinking = _string(extra.get("reasoning") or extra.get("reasoning_content"))
    probabilities = {}
    if choices:
        probabilities = _choice_probabilities(choice, choices)
        text = max(probabilities, key=probabilities.__getitem__)
    prompt_tokens = cached_tokens = generated_tokens = 0
    if usage := completion.usage:
        prompt_tokens = _integer(usage.prompt_tokens)
        generated_tokens = _integer(usage.completion_tokens)
        if usage.prompt_tokens_details:
            cached_tokens = _integer(usage.prompt_tokens_details.cached_tokens)
    return Answer(
        text=text,
        finish_reason="length" if reason == "length" and not choices else "stop",
        choice_probabilities=probabilities,
        receipt=Receipt(
            prompt_tokens=prompt_tokens,
            cached_prompt_tokens=cached_tokens,
            generated_tokens=generated_tokens,
            media=media,
            stage_seconds=stage_seconds,
            sampler="",
            prompt_token_ids=[],
        ),
        thinking=thinking,
    )


def _choice_probabilities(choice: Choice, choices: Sequence[str]) -> dict[str, float]:
    tokens = choice.logprobs.content if choice.logprobs else None
    if not (tokens and tokens[0].top_logprobs):
        problem = "the endpoint gives no log-probabilities: leave out --choices"
        raise RequestError("UNIMPLEMENTED", problem)
    weights = dict.fromkeys(choices, 0.0)
    for candidate in tokens[0].top_logprobs:
        text = candidate.token.removeprefix(" ")
        if text in weights:
            weights[text] += math.exp(float(candidate.logprob))
    total = sum(weights.values())
    if not total:
        raise RequestError("OUT_OF_RANGE", "no choice is among the endpoint's likeliest tokens")
    return {text: weight / total for text, weight in weights.items()}


def _string(value: object) -> str:
    return _STRING.validate_python(value or "")


def _integer(value: object) -> int:
    return _INTEGER.validate_python(value or 0)
