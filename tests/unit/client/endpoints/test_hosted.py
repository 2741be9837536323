"""Benchmarks and judges on stand-ins for hosted APIs."""

import json
from itertools import count

import pytest

from tests.support.contextual import overall, write_table
from tests.support.evals import http_server, load, records
from tests.support.hosted import (
    BAD_GEMINI_KEY,
    FILTERS,
    completion,
    gemini_limit,
    hosted,
    openai_error,
    prompt_of,
    reasoning_model,
)
from tests.support.servers import assert_refused

QUESTIONS = 12  # Three on each of four videos.
AT_ONCE = {"Retry-After": "0.001"}


@pytest.fixture
def ask(cli, made, run):
    def call(served, *options, **expected):
        command = "eval", "video-mme", made, "--out", run, "--server", served.url
        return cli(*command, "--blind", *options, **expected)

    return call


@pytest.fixture
def contextual(cli, run, tmp_path):
    table = write_table(tmp_path / "balls")

    def call(model, *options, **expected):
        command = "eval", "contextual", table, "--out", run, "--server", model.url
        return cli(*command, *options, **expected)

    return call


def cause(stopped):
    return stopped.stderr.splitlines()[-1]


def answered(run):
    return sum(bool(record["answer"]) for record in records(run))


def test_a_reasoning_model_stops_early_and_then_runs_with_the_remedy(ask, run):
    with hosted(reasoning_model()) as served:
        assert "all 16 tokens on thinking: run it with --thinking" in cause(ask(served, ok=False))
        assert len(served.bodies) == 2 + 3
        served.bodies.clear()
        finished = ask(served, "--thinking")
    assert len(served.bodies) == 3 + QUESTIONS
    assert set(served.bodies[-1]) == {"model", "messages", "max_completion_tokens"}
    assert answered(run) == QUESTIONS
    assert load(run, "run.json")["settings"]["endpoint_refused"] == {
        "chat_template_kwargs": "left out",
        "max_tokens": "sent as max_completion_tokens",
        "temperature": "left out",
    }
    for report in finished.stdout, (run / "report.md").read_text():
        assert "temperature was left out" in " ".join(report.split())


def test_a_resumed_run_goes_on_without_the_fields_that_were_refused(ask, run):
    model, turns = reasoning_model(thinking_tokens=0), count()
    no_key = openai_error(401, "Incorrect API key provided")
    with hosted(lambda body: model(body) if next(turns) < 3 else no_key) as served:
        ask(served, ok=False)
    assert answered(run) == 1
    # Another stand-in, since requests of the stopped run may still be reaching the first.
    with hosted(lambda body: completion("A")) as served:
        ask(served)
    assert len(served.bodies) == QUESTIONS - 1
    assert not any("temperature" in body for body in served.bodies)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--temperature", 0.5], "leave out --temperature"),
        (["--choices"], "leave out --choices"),
        (["--template-option", "style=brief"], "leave out --template-option"),
        (["--extra-body", '{"temperature": 0.5}'], "change temperature in --extra-body"),
    ],
)
def test_a_field_that_the_user_chose_is_never_dropped(ask, run, options, remedy):
    with hosted(reasoning_model(thinking_tokens=0)) as served:
        assert remedy in cause(ask(served, *options, ok=False))
    assert not answered(run)


def test_one_question_whose_error_quotes_a_field_does_not_change_the_others(ask, run):
    def respond(body):
        if len(served.bodies) <= 2:  # The first question, with the field and without it.
            return openai_error(400, "cannot read: 'What is the temperature?'")
        return completion("A")

    with hosted(respond) as served:
        ask(served)
    assert served.bodies[-1]["temperature"] == 0
    assert "endpoint_refused" not in load(run, "run.json")["settings"]


@pytest.mark.parametrize(
    ("reply", "requests", "remedy"),
    [
        (BAD_GEMINI_KEY, 1, "--key-env names"),
        (openai_error(404, "The model does not exist", code="model_not_found"), 1, "check --model"),
        (openai_error(400, "hosted is not a valid model ID"), 1, "check --model"),
        (openai_error(429, "Check your plan", code="insufficient_quota"), 1, "quota is used up"),
        (gemini_limit("30s", "Day"), 1, "quota is used up"),
        (gemini_limit("3600s"), 1, "a wait of 3600 s"),
        (openai_error(400, "max_tokens or model output limit was reached"), 3, "--thinking"),
        ((200, {"choices": [{"finish_reason": "length"}]}, {}), 3, "--thinking"),
        (completion("<think>The first", "length"), 3, "--thinking"),
        (openai_error(400, "User location is not supported"), 3, "location is not supported"),
        ((200, b"<html>", {}), 3, "no chat completion"),
        ((500, {}, AT_ONCE), 3 * 3, "answered 500"),
    ],
)
def test_a_fault_of_every_question_stops_the_run_early(ask, run, reply, requests, remedy):
    with hosted(lambda body: reply) as served:
        assert remedy in cause(ask(served, ok=False))
        assert len(served.bodies) == requests
        assert not (run / "summary.json").exists()
        served.respond = lambda body: completion("A")
        ask(served)
    assert not load(run)["failures"]


def test_a_bad_key_is_found_in_the_list_of_models(ask, run):
    with hosted(None, listing=BAD_GEMINI_KEY) as served:
        assert_refused(ask(served, "--model", "hosted", ok=False), "--key-env names")
    assert not run.exists()


@pytest.mark.parametrize("options", [[], ["--choices"]])
def test_a_model_whose_template_opens_its_thinking_is_found_out(ask, run, options):
    def respond(body):
        if body["max_tokens"] < 100:
            return completion("Okay, so A man is", "length")
        return completion("Okay, so A man is here.</think>\n\nB")

    with hosted(respond, owner="vllm") as served:
        assert "--thinking" in cause(ask(served, *options, ok=False))
        assert len(served.bodies) <= 1 + 3
        ask(served, "--thinking")
    answer = records(run)[0]["answer"]
    assert (answer["thinking"], answer["text"]) == ("Okay, so A man is here.", "B")


def test_a_wordy_model_is_not_taken_for_one_that_thinks(ask, run):
    with hosted(lambda body: completion("A, because", "length")) as served:
        ask(served)
    assert answered(run) == QUESTIONS
    assert len(served.bodies) == QUESTIONS + 1


def test_with_thinking_on_one_hard_question_is_an_answer_that_was_cut_off(ask, run):
    replies = iter([completion("A"), completion("", "length")])
    with hosted(lambda body: next(replies, completion("A"))) as served:
        ask(served, "--thinking")
    assert [each["answer"]["finish_reason"] for each in records(run)].count("length") == 1


@pytest.mark.parametrize("provider", FILTERS)
def test_filtered_questions_are_named_as_failures_and_stop_nothing(ask, run, provider):
    turns = count()
    with hosted(lambda body: FILTERS[provider] if next(turns) < 5 else completion("A")) as served:
        report = " ".join(ask(served).stdout.split())
    assert "5 questions failed" in report
    assert "content filter withheld" in report
    assert answered(run) == QUESTIONS - 5


def test_a_rerun_of_only_failed_questions_still_reports(ask, run):
    turns, broken = count(), openai_error(400, "Invalid image")
    with hosted(lambda body: broken if next(turns) else completion("A")) as served:
        for _ in range(2):
            assert f"{QUESTIONS - 1} questions failed" in ask(served).stdout


def test_a_delay_that_is_only_in_the_body_is_waited_for(ask, run):
    turns = count()
    with hosted(lambda body: completion("A") if next(turns) else gemini_limit("1.5s")) as served:
        ask(served)
    _, limited, retried, *_ = served.seen
    assert retried.time - limited.time >= 1.5
    assert answered(run) == QUESTIONS


def test_a_judge_is_adapted_to_and_the_report_says_so(contextual, run):
    with (
        hosted(lambda body: completion("<think>Hmm.</think>A ball.")) as model,
        hosted(reasoning_model("Judgement: Yes")) as judge,
    ):
        finished = contextual(model, "--judge", judge.url)
    assert overall(run)["strict acceptance"] == 1
    assert "The judge refused" in finished.stdout
    assert not any("Hmm" in prompt_of(body) for body in judge.bodies)
    [settings] = (
        json.loads(path.read_text())["settings"] for path in run.glob("judges/*/run.json")
    )
    assert set(settings["endpoint_refused"]) == {"max_tokens", "temperature"}


@pytest.mark.parametrize(
    ("respond", "remedy"),
    [
        (lambda body: BAD_GEMINI_KEY, "--judge-key-env"),
        (lambda body: openai_error(404, "No such model"), "--judge-model"),
        (reasoning_model(thinking_tokens=600), "raise --judge-max-tokens"),
    ],
)
def test_a_judge_that_cannot_answer_stops_the_run_before_it_starts(contextual, respond, remedy):
    with hosted(lambda body: completion("A ball.")) as model, hosted(respond) as judge:
        assert_refused(contextual(model, "--judge", judge.url, ok=False), remedy)
    assert not model.bodies


def test_a_judge_that_thinks_too_long_only_about_real_answers_stops_too(contextual, run):
    def respond(body):
        is_starved = "<candidate>" in prompt_of(body) and body["max_tokens"] < 1000
        return completion("", "length") if is_starved else completion("Judgement: Yes")

    with hosted(lambda body: completion("A ball.")) as model, hosted(respond) as judge:
        stopped = contextual(model, "--judge", judge.url, ok=False)
        assert "raise --judge-max-tokens" in cause(stopped)
        contextual(model, "--judge", judge.url, "--judge-max-tokens", 1000)
    assert (overall(run)["strict acceptance"], len(model.bodies)) == (1, 4)


def test_nothing_follows_a_redirect_to_another_address_in_clear(ask):
    with hosted(lambda body: completion("A")) as other:
        moved = 307, {}, {"Location": f"{other.url}/chat/completions"}
        with hosted(lambda body: moved) as served:
            assert "redirect" in cause(ask(served, ok=False))
    assert not other.seen


def test_a_redirect_within_the_address_is_followed_with_the_key(ask, run, monkeypatch):
    def respond(body):
        moved = 307, {}, {"Location": "/v2/chat"}
        return completion("A") if len(served.bodies) > 1 else moved

    monkeypatch.setenv("KEY", "made-up")
    with hosted(respond) as served:
        ask(served, "--key-env", "KEY")
    assert served.seen[2].path == "/v2/chat"
    assert served.seen[2].headers["Authorization"] == "Bearer made-up"


def test_what_is_meant_for_loopback_goes_to_no_proxy(ask, monkeypatch):
    with (
        http_server(lambda request: (401, {}, {})) as proxy,
        hosted(lambda body: completion("A")) as served,
    ):
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        ask(served)
    assert not proxy.seen
