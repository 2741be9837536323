import asyncio
import base64
import io
import math
import shutil
import zipfile
from itertools import count, pairwise

import numpy as np
import pytest
from PIL import Image

from telecine import RequestError, Video
from telecine.evals.backends.local_frames import LocalFrames
from tests.support.evals import endpoint, load, prompts, records, text_of
from tests.support.hosted import completion, hosted, openai_error
from tests.support.media import decode_from_start
from tests.support.servers import assert_refused

KEY = "made-up-key-123"


@pytest.fixture
def ask(cli, made, run):
    def call(url, *options, **expected):
        blind = "--blind", "--duration", "long"
        return cli(
            "eval", "video-mme", made, "--out", run, "--server", url, *blind, *options, **expected
        )

    return call


def test_it_gets_the_same_frames_and_prompts_as_a_server(cli, tiny_server, made, data, tmp_path):
    with zipfile.ZipFile(data / "videos_chunked_01.zip", "w") as archive:
        archive.write(data / "data/demo-4.mp4", "data/demo-4.mp4")
    (data / "data/demo-4.mp4").unlink()
    options = "--frames", 3, "--subtitles", "both", "--duration", "long", "--max-tokens", 2
    with endpoint(lambda text: "D") as served:
        for name, address in ("url", served.url), ("grpc", tiny_server.address):
            cli("eval", "video-mme", data, "--out", tmp_path / name, "--server", address, *options)
    assert prompts(tmp_path / "url") == prompts(tmp_path / "grpc")
    plan, expected = (
        records(tmp_path / name)[0]["answer"]["receipt"]["media"][0]["plan"]
        for name in ("url", "grpc")
    )
    assert plan == expected
    _, frames = decode_from_start(made / "data/demo-4.mp4", plan["frame_indices"])
    *pictures, _ = served.asked[0].body["messages"][0]["content"]
    for part, (frame, _) in zip(pictures, frames.values(), strict=True):
        sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        assert np.abs(np.asarray(sent, int) - frame).mean() < 1
    sent = {f"[video]\n{text_of(each.body['messages'][0])}" for each in served.asked}
    assert sent == set(prompts(tmp_path / "grpc").values())
    assert set(served.asked[0].body) == {"model", "messages", "max_tokens", "temperature"}
    assert load(tmp_path / "url")["accuracy"]["with_subtitles"]["overall"]["correct"] == 1
    assert (
        load(tmp_path / "url", "sittings.json")["1"]["servers"][0]["model_revision"]
        == "scripted-0613"
    )
    assert len(list((tmp_path / "url" / "previews").iterdir())) == 1


def test_a_key_goes_only_where_it_is_meant_and_never_into_the_run(ask, run, monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID":
        monkeypatch.setenv(name, "meant-for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: meant-for-openai")
    monkeypatch.setenv("MY_KEY", KEY)
    with endpoint(lambda text: (400, {"error": {"message": f"bad, {KEY}"}}, {})) as served:
        finished = ask(served.url, "--key-env", "MY_KEY", ok=False)
        assert {each.headers["Authorization"] for each in served.seen} == {f"Bearer {KEY}"}
        assert "bad, [key]" in finished.stdout
        assert not any(KEY in path.read_text() for path in run.rglob("*") if path.is_file())
        ask(served.url, ok=False)
    assert "Authorization" not in served.seen[-1].headers
    assert not any("meant-for-openai" in str(each.headers) for each in served.seen)


def test_requests_are_paced_and_all_wait_when_told_to(ask, run):
    turns = count()
    limited = 429, {"error": {"message": "slow down"}}, {"Retry-After": "1"}
    with endpoint(lambda text: "A" if next(turns) else limited) as served:
        ask(served.url, "--requests-per-minute", 200)
    first, *later = (after.time - before.time for before, after in pairwise(served.asked))
    assert first >= 1
    assert len(later) == 2
    assert sum(later) > 0.4
    assert not load(run)["failures"]


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "--key-env names"), (429, "same command again to resume")]
)
def test_a_refusal_of_everything_stops_the_run_and_marks_nothing_wrong(ask, run, status, cause):
    with endpoint(lambda text: (status, {}, {"Retry-After": "0.001"})) as served:
        assert cause in ask(served.url, ok=False).stderr.splitlines()[-1]
    assert records(run) == []


def test_questions_move_from_an_endpoint_that_is_down(cli, made, run):
    down = 503, {}, {"Retry-After": "0.001"}
    with endpoint(lambda text: down) as failing, endpoint(lambda text: "A") as working:
        servers = "--server", failing.url, "--server", working.url
        cli("eval", "video-mme", made, "--out", run, "--blind", *servers)
    assert failing.asked
    assert [record["answer"]["text"] for record in records(run)] == ["A"] * 12


def test_choices_come_from_log_probabilities(ask, run):
    chances = {"The": 0.5, "B": 0.2, " B": 0.1, "A": 0.1}
    likeliest = [{"token": token, "logprob": math.log(p)} for token, p in chances.items()]
    reply = {"logprobs": {"content": [likeliest[0] | {"top_logprobs": likeliest}]}}
    with endpoint(lambda text: reply) as served:
        ask(served.url, "--choices")
    answer = records(run)[0]["answer"]
    assert answer["text"] == "B"
    assert answer["choice_probabilities"] == pytest.approx({"A": 0.25, "B": 0.75, "C": 0, "D": 0})


def test_vllm_is_told_everything_and_an_extra_body_has_the_last_word(ask):
    with endpoint(lambda text: "A", owner="vllm") as served:
        ask(served.url, "--extra-body", '{"temperature": null, "reasoning_effort": "low"}')
    body = served.asked[0].body
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert (body["repetition_penalty"], body["reasoning_effort"]) == (1, "low")
    assert "temperature" not in body


def test_mistakes_are_named_before_any_work(ask, cli, made, run, tiny_server):
    with endpoint(lambda text: "A", models=["one", "two"]) as served:
        for url, options, cause in [
            (served.url, [], "serves one, two: name one with --model"),
            (served.url.removesuffix("/v1"), [], "/v1 in the URL"),
            (f"{served.url}?key={KEY}", [], "cannot hold a password"),
            (served.url, ["--key-env", KEY], "is not set"),
            (served.url, ["--extra-body", "[]"], "takes a JSON object"),
            (served.url, ["--model", "one", "--transcript"], "--speech-server"),
            (tiny_server.address, ["--model", "one"], "are for OpenAI-compatible URLs"),
        ]:
            assert_refused(refused := ask(url, *options, ok=False), cause)
            assert KEY not in refused.stderr
        options = "--out", run, "--server", served.url, "--model", "one"
        assert_refused(cli("eval", "video-mme", made, *options, ok=False), "give --frames")
        assert not run.exists()
        ask(served.url, "--model", "one")
        assert_refused(ask(served.url, "--model", "two", ok=False), 'model was "one"')


def images_in(body):
    return sum(part["type"] == "image_url" for part in body["messages"][0]["content"])


def test_frames_that_are_too_many_stop_the_run_and_fewer_then_fit(cli, made, run):
    refusal = openai_error(400, "Total image size is 50.6MB, which exceeds the allowed limit")
    with hosted(lambda body: refusal if images_in(body) > 2 else completion("A")) as served:
        command = "eval", "video-mme", made, "--out", run, "--server", served.url
        assert "--max-pixels" in cli(*command, "--frames", 3, ok=False).stderr.splitlines()[-1]
        assert len(served.bodies) <= 1 + 2 * 3
        cli(*command, "--frames", 2)
    assert not load(run)["failures"]


def test_a_broken_video_and_a_refused_one_fail_only_their_own_questions(cli, data, run):
    def respond(body):
        is_first = (
            body["messages"][0]["content"][0] == served.bodies[0]["messages"][0]["content"][0]
        )
        return (413, b"<html>", {}) if is_first else completion("A")

    (data / "data/demo-1.mp4").write_bytes(b"no video")
    with hosted(respond) as served:
        cli("eval", "video-mme", data, "--out", run, "--server", served.url, "--frames", 2)
    assert sum(bool(record["answer"]) for record in records(run)) == 6
    assert len(load(run)["failures"]) == 6


async def test_frames_are_read_again_after_a_cancel_or_a_failure(made, tmp_path):
    frames, path = LocalFrames(1), tmp_path / "clip.mp4"
    video = Video(path, frames=2)
    try:
        path.write_bytes(b"not yet a video")
        with pytest.raises(RequestError):
            await frames.read(video)
        shutil.copy(made / "data/demo-1.mp4", path)
        alone = asyncio.create_task(frames.read(video))
        await asyncio.sleep(0)
        alone.cancel()
        await asyncio.wait([alone])
        leaving, staying = (asyncio.create_task(frames.read(video)) for _ in range(2))
        await asyncio.sleep(0)
        leaving.cancel()
        assert len((await staying).images) == 2
        assert alone.cancelled()
    finally:
        await frames.close()


def test_a_rerun_for_replaced_videos_stops_early_too(cli, data, run):
    with hosted(lambda body: completion("A")) as served:
        command = "eval", "video-mme", data, "--out", run, "--server", served.url, "--frames", 1
        cli(*command)
        for path in (data / "data").iterdir():
            path.write_bytes(path.read_bytes() + b"\0\0\0\x08free")
        served.respond = lambda body: openai_error(400, "Not available in your region")
        assert "one question after another" in cli(*command, ok=False).stderr
