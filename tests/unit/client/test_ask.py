"""`ask` says when an answer is not whole."""

import json

import pytest

from tests.support.media import ball
from tests.support.scripted import CONTEXT, ScriptedEngine, scripted_server_thread


@pytest.fixture(scope="module")
def ask(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ask")
    ball("red", size=(64, 48)).save(image := folder / "ball.png")
    with scripted_server_thread(folder, ScriptedEngine(lambda prompt: "word " * 20)) as server:
        yield lambda *arguments: cli("ask", image, *arguments, "--server", server.address)


def test_a_whole_answer_gets_no_notice(ask):
    assert ask("?").stderr == ""


def test_a_cut_off_answer_is_named_with_its_remedy(ask):
    notice = "telecine: the answer was cut off after 4 tokens: raise --max-tokens\n"
    plain, as_json = ask("?", "--max-tokens", 4), ask("?", "--max-tokens", 4, "--json")
    assert (plain.stdout, plain.stderr) == ("word\n", notice)
    assert (json.loads(as_json.stdout)["finish_reason"], as_json.stderr) == ("length", notice)
    assert "the context is full" in ask("?" * (CONTEXT - 60)).stderr
