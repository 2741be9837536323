"""A stand-in for hosted chat APIs, with errors in the forms that their users have reported."""

from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.evals import http_server, text_of


def openai_error(status, message, param=None, code=None):
    error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return status, {"error": error}, {}


def gemini_error(status, message, *details):
    return status, [{"error": {"code": status, "message": message, "details": details}}], {}


def gemini_limit(delay, period="Minute"):
    quota = {"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}]}
    retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}
    return gemini_error(429, "You exceeded your current quota", quota, retry)


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}, {}


BAD_GEMINI_KEY = gemini_error(400, "API key not valid.", {"reason": "API_KEY_INVALID"})
FILTERS = {
    "openai": completion(None, "content_filter"),
    "gemini": (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, {}),
    "azure": openai_error(400, "The response was filtered", "prompt", "content_filter"),
    "openrouter": openai_error(403, "Your input was flagged for violence"),
}


def reasoning_model(answer="A", thinking_tokens=100):
    """Refuses fields as Azure's reasoning models do, and counts hidden thinking in the length."""

    def respond(body):
        if "chat_template_kwargs" in body:
            return openai_error(400, "Unrecognized request argument supplied: chat_template_kwargs")
        if "max_tokens" in body:
            message = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            return openai_error(400, message, "max_tokens", "unsupported_parameter")
        for name in "temperature", "logprobs":
            if name in body:
                return openai_error(400, f"Unsupported value: '{name}'", name, "unsupported_value")
        if body["max_completion_tokens"] <= thinking_tokens:
            return completion("", "length")
        return completion(answer)

    return respond


def prompt_of(body):
    return text_of(body["messages"][-1])


@contextmanager
def hosted(respond, listing=None, owner="system"):
    """`respond(body)` gives the status, the body and the headers. `bodies` has every request's."""
    served = SimpleNamespace(bodies=[], respond=respond)

    def route(request):
        if request.path == "/v1/models":
            return listing or (200, {"data": [{"id": "hosted", "owned_by": owner}]}, {})
        served.bodies.append(request.body)
        return served.respond(request.body)

    with http_server(route) as server:
        served.url, served.seen = f"{server.url}/v1", server.seen
        yield served
