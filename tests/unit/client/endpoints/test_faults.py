"""What an endpoint's errors are taken to mean, and which are tried again."""

import asyncio
from contextlib import aclosing
from itertools import count

import httpx2
import openai
import pytest

from telecine.evals.backends.adaptation import refused_fields
from telecine.evals.backends.faults import ErrorReply, Fault
from telecine.evals.backends.http_api import HttpApi
from tests.support.hosted import completion, gemini_error, gemini_limit, hosted, openai_error


def read(reply):
    status, body, headers = reply
    return ErrorReply.of(httpx2.Response(status, json=body, headers=headers))


@pytest.mark.parametrize(
    ("status", "message", "fault"),
    [
        (413, "", Fault.TOO_LARGE),
        (400, "Total image size is 50.6MB, which exceeds the allowed limit", Fault.TOO_LARGE),
        (400, "At most 5 image(s) may be provided in one request.", Fault.TOO_LARGE),
        (400, "This model's maximum context length is 2048 tokens", Fault.TOO_LARGE),
        (400, "max_tokens is too large: 8192", Fault.TOO_LARGE),
        (429, "Request too large for gpt-4o on tokens per min (TPM)", Fault.TOO_LARGE),
        (429, "Rate limit reached for gpt-4o on tokens per min (TPM)", Fault.BUSY),
        (429, "You exceeded your current quota", Fault.BUSY),
        (400, "API key expired. Please renew the API key.", Fault.KEY),
        (400, "Your credit balance is too low", Fault.QUOTA),
        (400, "'temperature' does not support 0 with this model.", Fault.OTHER),
        (500, "content_filter crashed", Fault.OTHER),
    ],
)
def test_faults_are_told_apart(status, message, fault):
    assert read(openai_error(status, message)).fault is fault


@pytest.mark.parametrize(
    "body", [None, [], 3, "no", {"error": "no"}, [{"error": {"details": [1, {"retryDelay": []}]}}]]
)
def test_an_error_of_any_shape_is_read(body):
    error = read((429, body, {"Retry-After": "nan"}))
    assert (error.fault, error.retry_seconds) == (Fault.BUSY, None)


@pytest.mark.parametrize(
    ("reply", "refused"),
    [
        (gemini_error(400, 'Unknown name "seed": Cannot find field.'), ["seed"]),
        (
            openai_error(400, "Unrecognized request arguments supplied: seed, top_k"),
            ["seed", "top_k"],
        ),
        ((422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "top_k"]}]}, {}), ["top_k"]),
        (openai_error(400, "seed cannot go with top_k", param="seed"), ["seed"]),
        (openai_error(400, "max_tokens is too large", param="max_tokens"), []),
        (openai_error(500, "bad seed"), []),
    ],
)
def test_the_fields_that_an_error_names_are_found(reply, refused):
    assert refused_fields(read(reply), ["max_tokens", "seed", "top_k"]) == refused


@pytest.mark.parametrize("do_others_get_through", [True, False])
async def test_a_rate_limit_is_given_up_on_only_if_nothing_gets_through(do_others_get_through):
    loop, losses = asyncio.get_running_loop(), count()

    def respond(body):
        if body["who"] == "other" or next(losses) >= 12:
            return completion("A")
        if do_others_get_through:
            asyncio.run_coroutine_threadsafe(api.complete({"who": "other"}), loop).result()
        return gemini_limit("0.001s")

    with hosted(respond) as served:
        api = HttpApi(served.url, None, None)
        async with aclosing(api):
            if do_others_get_through:
                assert await api.complete({"who": "unlucky"}) == completion("A")[1]
            else:
                with pytest.raises(openai.RateLimitError):
                    await api.complete({"who": "unlucky"})
