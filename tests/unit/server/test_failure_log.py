"""Each failed request gets one line in the log, with the client's id and none of its text."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine import Client, Message, Query, RequestError, ServerPath, Video
from telecine_server.api.failure_log import _without_quotes
from tests.support.scripted import ScriptedEngine, scripted_server_thread

SECRET = "my secret"


def reply(prompt):
    if "fail" in prompt:
        raise ValueError(f"cannot handle {prompt}")
    return "A"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        scripted_server_thread(tmp_path_factory.mktemp("log"), ScriptedEngine(reply)) as server,
        Client(server.address) as client,
    ):
        yield client


def evaluate(client, query):
    (result,) = client.evaluate([query])
    raise result.error


FAILING = {
    "INVALID_ARGUMENT: the choices": Query([Message(SECRET)], choices=[SECRET, f"{SECRET}'s"]),
    "INVALID_ARGUMENT: the prompt is too long": Query([Message(SECRET * 1000)]),
    "NOT_FOUND": Query([Message([Video(ServerPath("a\nb.mp4")), SECRET])]),
    "INTERNAL: ValueError at server/test_failure_log.py:": Query([Message(f"fail {SECRET}")]),
}


@pytest.mark.parametrize("send", [Client.generate, evaluate])
@pytest.mark.parametrize("cause", FAILING)
def test_a_failure_is_one_line_with_the_id_that_the_client_has(client, caplog, send, cause):
    with caplog.at_level(logging.INFO, "telecine_server"):
        client.ask(SECRET)
        with pytest.raises(RequestError) as raised:
            send(client, FAILING[cause])
    (line,) = caplog.text.splitlines()
    error = raised.value
    assert len(error.request_id) == 12
    assert str(error) == f"{error.message} (request {error.request_id})"
    assert f"request {error.request_id}: " in line
    assert cause in line
    assert SECRET not in line


def test_debug_shows_every_call_and_errors_in_full(client, caplog):
    with caplog.at_level(logging.DEBUG, "telecine_server"):
        client.ask("Hello")
        with pytest.raises(RequestError):
            client.ask("fail")
    assert ": OK in " in caplog.text
    assert "ValueError: cannot handle" in caplog.text


@given(st.text("§'\"\\\n ", max_size=500), st.text("§'\"\\\n "))
def test_no_quoted_text_is_left_in_a_cause(first, second):
    cause = _without_quotes(ValueError(f"the model's choices {first!r} and {second!r} differ"))
    assert cause.startswith("the model's choices '...'")
    assert "§" not in cause
