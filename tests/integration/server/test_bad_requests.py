"""A bad request fails alone, with the fitting status and its cause."""

import pytest

from telecine import Image, MediaId, Message, Query, RequestError, ServerPath, Video
from tests.support.media import clip


def ask(*parts, **options):
    return Query([Message(parts)], **options)


@pytest.fixture
def bad_queries(tmp_path):
    good, text = clip(tmp_path / "good.mp4", 200), tmp_path / "text.mp4"
    text.write_text("no video here")
    (tmp_path / "empty.mp4").touch()
    invalid = {
        "not a readable video": ask(Video(text)),
        "image or video 2 of 2: not an image": ask(Video(good), Image(text)),
        "empty": ask(Video(tmp_path / "empty.mp4")),
        "too long: it has over 12800 tokens": ask(Video(good, frames=200)),
        "too long: it has 9": ask("word " * 9000),
        "over 4 MiB": ask("word " * 10**6),
        "frame_count must be from 1 to 4096": ask(Video(good, frames=0)),
        "sampling cannot be sent": ask(Video(good, frames=-1)),
        "no messages": Query([]),
        "message 1 is empty": ask(),
        "max_tokens": ask("Hello", max_tokens=0),
        "temperature": ask("Hello", temperature=float("nan")),
        "seed": ask("Hello", seed=-1),
        "top_k cannot be sent": ask("Hello", top_k=-1),
        "top_k must be": ask("Hello", top_k=2**31),
        "top_p must be": ask("Hello", top_p=0),
        "min_p must be": ask("Hello", min_p=1.5),
        "presence_penalty must be": ask("Hello", presence_penalty=-3),
        "repetition_penalty must be": ask("Hello", repetition_penalty=0),
        "logprobs must be": ask("Hello", logprobs=21),
        "stop takes up to": ask("Hello", stop=[""]),
        "stop takes a list": ask("Hello", stop="."),
        "top_p cannot go with choices": ask("Hello", choices=["A", "B"], top_p=0.5),
        "same token": ask("Hello", choices=["A cat", "A dog"]),
    }
    return [
        *((query, "INVALID_ARGUMENT", cause) for cause, query in invalid.items()),
        (ask(Video(MediaId("0" * 64))), "NOT_FOUND", "unknown media id 000"),
        (ask(Video(MediaId("../../etc"))), "NOT_FOUND", "unknown media id"),
        (ask(Video(tmp_path / "absent.mp4")), "NOT_FOUND", "no such file"),
        (ask(Video(ServerPath("absent.mp4"))), "NOT_FOUND", "no file 'absent.mp4'"),
        (ask(Video(ServerPath(str(good)))), "PERMISSION_DENIED", "--media-root"),
    ]


def test_each_fails_its_call_before_any_decoding(tiny_server, bad_queries):
    growth = tiny_server.watch()
    for query, code, cause in bad_queries:
        with pytest.raises(RequestError, match=cause) as raised:
            tiny_server.client.generate(query)
        assert raised.value.code == code
    assert growth("telecine_frames_decoded_total") == 0
    assert growth("telecine_requests_total", method="Generate", status="PERMISSION_DENIED") == 1
    assert tiny_server.metric("telecine_requests_in_flight") == 0


def test_the_stream_and_the_engine_go_on(server, bad_queries):
    good = ask("Is water wet?", choices=["Yes", "No"])
    queries = [good, *(query for query, _, _ in bad_queries), good]
    results = sorted(server.client.evaluate(queries), key=lambda result: result.index)
    assert [result.index for result in results] == list(range(len(queries)))
    first, *failures, last = results
    for result, (_, code, cause) in zip(failures, bad_queries, strict=True):
        assert result.error.code == code
        assert cause in result.error.message
    assert first.answer.text == last.answer.text == server.client.generate(good).text


def test_an_answer_stops_where_the_context_ends(tiny_server):
    answer = tiny_server.client.ask("word " * 8175, max_tokens=100)
    assert answer.finish_reason == "length"
    assert answer.receipt.prompt_tokens + answer.receipt.generated_tokens == 8192
