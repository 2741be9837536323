"""Statuses, deadlines and slow readers, over real gRPC to a scripted model and engine."""

import grpc
import pytest

from telecine import Client, Message, Query, RequestError
from telecine_proto import pb, rpc
from tests.support.media import clip
from tests.support.scripted import (
    ScriptedEngine,
    metrics_page,
    scripted_server_thread,
    watch_metrics,
)
from tests.support.servers import eventually

PER_STREAM = 8


def reply(prompt):
    if "fail" in prompt:
        raise KeyError("a secret")
    return "a" * 300


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder, limits = tmp_path_factory.mktemp("grpc"), {"max_requests_per_stream": PER_STREAM}
    with scripted_server_thread(folder, ScriptedEngine(reply), scheduler=limits) as server:
        clip(server.root / "clip.mp4", 8, size=(64, 48))
        (server.root / "text.mp4").write_text("no video here")
        yield server


@pytest.fixture(scope="module")
def stub(scripted):
    with grpc.insecure_channel(scripted.address) as channel:
        yield rpc.InferenceServiceStub(channel)


@pytest.fixture
def paused(scripted):
    scripted.engine.unpaused.clear()
    yield scripted.engine
    scripted.engine.unpaused.set()


def query(*parts, role=pb.ROLE_USER, **options):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return pb.Query(messages=[pb.Message(role=role, parts=parts)], **options)


def video(path="clip.mp4", **sampling):
    return {"video": {"media": {"path": path}, **sampling}}


def wait_until_idle():
    eventually(lambda: metrics_page().total("telecine_requests_in_flight") == 0, seconds=20)


INVALID = {
    "no messages": pb.Query(),
    "message 1 is empty": query(),
    "has an empty part": query("a", {}),
    "unknown role 9": query("a", role=9),
    "1025 parts; the limit is 1024": query(*"a" * 1025),
    "neither a media id nor a path": query({"image": {}}),
    "image or video 2 of 2: frame_count must be": query(video(), "a", video(frame_count=0)),
    "image or video 2 of 2: not an image": query(video(), {"image": {"path": "text.mp4"}}),
    "not a readable video": query(video("text.mp4")),
    "max_tokens must be at least 1": query("a", max_tokens=0),
    "temperature must be from 0 to 2, not nan": query("a", temperature=float("nan")),
    "top_p must be": query("a", top_p=0),
    "seed must be": query("a", seed=-1),
    "logprobs must be from 0 to 20": query("a", logprobs=21),
    "stop takes up to 16": query("a", stop=["."] * 17),
    "thinking cannot go with choices": query("a", choices="AB", thinking=True),
    "top_k cannot go with choices": query("a", choices="AB", top_k=2, seed=1),
    "logprobs cannot go with choices": query("a", choices="AB", logprobs=0),
    "stop cannot go with choices": query("a", choices="AB", stop=["."]),
    "choices must number": query("a", choices="A"),
    "has no such mode": query("a", thinking=True),
    "set thinking, and not": query("a", template_options={"enable_thinking": True}),
    "is no text, number or boolean": query("a", template_options={"part": [1]}),
    "has no option 'tools'": query("a", template_options={"tools": 1}),
    "length of cache_salt must be": query("a", cache_salt="s" * 257),
    "too long: it has over": query("a" * 10**6),
}
REFUSALS = [
    *((each, "INVALID_ARGUMENT", cause) for cause, each in INVALID.items()),
    (query({"image": {"id": "0" * 64}}), "NOT_FOUND", "unknown media id"),
    (query(video("../outside.mp4")), "PERMISSION_DENIED", "--media-root"),
    (query("fail"), "INTERNAL", "the server failed on this request; its log has the details"),
]


@pytest.mark.parametrize(("bad", "status", "cause"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_both_calls_give_a_failure_its_status_and_cause(stub, bad, status, cause):
    growth = watch_metrics()
    with pytest.raises(grpc.RpcError) as raised:
        list(stub.Generate(pb.GenerateRequest(query=bad)))
    assert raised.value.code().name == status
    assert cause in raised.value.details()

    requests = pb.EvaluateRequest(id="bad", query=bad), pb.EvaluateRequest(query=query("a", seed=1))
    results = {response.id: response for response in stub.Evaluate(iter(requests))}
    assert results["bad"].failure.code == grpc.StatusCode[status].value[0]
    assert results["bad"].failure.message == raised.value.details()
    assert results[""].answer.finish_reason == pb.FINISH_REASON_LENGTH
    assert growth("telecine_requests_total", status=status) == 2
    assert growth("telecine_frames_decoded_total") == 0


def test_an_answer_carries_its_whole_receipt(stub):
    asked = query(video(times=[0, 0.2]), max_tokens=2, logprobs=1, return_prompt_token_ids=True)
    *texts, last = stub.Generate(pb.GenerateRequest(query=asked))
    answer, (media,) = last.answer, last.answer.receipt.media
    assert [each.text for each in texts] == [each.text for each in answer.logprobs] == ["a", "a"]
    assert answer.logprobs[0].likeliest[0].token_id == answer.logprobs[0].token_id
    assert len(answer.receipt.prompt_token_ids) == answer.receipt.prompt_tokens
    assert (answer.receipt.sampler, media.visual_cache) == ("scripted", pb.VISUAL_CACHE_MISS)
    assert {"plan", "decode", "prefill", "generate"} <= set(answer.receipt.stage_seconds)
    planned = stub.PlanFrames(pb.PlanFramesRequest(**video(times=[0, 0.2])))
    assert media.plan == planned.plan
    assert (len(media.plan.frame_indices), media.plan.frame_count, media.plan.width) == (2, 8, 64)


def test_previews_come_in_the_order_asked(stub):
    request = pb.PreviewFramesRequest(media={"path": "clip.mp4"}, frame_indices=[7, 0, 7])
    last, first, again = stub.PreviewFrames(request).pictures
    assert last == again != first


def test_a_deadline_ends_the_work(scripted, paused):
    with Client(scripted.address, timeout=0.3) as client, pytest.raises(RequestError) as raised:
        client.generate(Query([Message("Hello")]))
    assert raised.value.code == "DEADLINE_EXCEEDED"
    wait_until_idle()
    assert paused.running == 0


def test_a_stream_has_a_limited_number_of_requests_and_cancelling_frees_them(stub, paused):
    growth = watch_metrics()
    call = stub.Evaluate(pb.EvaluateRequest(query=query("a")) for _ in range(100))
    eventually(lambda: paused.running == PER_STREAM)
    call.cancel()
    wait_until_idle()
    assert growth("telecine_requests_total", status="CANCELLED") == PER_STREAM
    assert paused.running == 0


def test_a_stream_that_is_not_read_holds_no_place_in_the_engine(scripted):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    with grpc.insecure_channel(scripted.address, options) as channel:
        request = pb.GenerateRequest(query=query("a", max_tokens=300))
        call = rpc.InferenceServiceStub(channel).Generate(request)
        next(call)
        wait_until_idle()
        assert list(call)[-1].answer.receipt.generated_tokens == 300


@pytest.mark.parametrize(
    ("chunks", "size", "cause"),
    [([], 0, "empty"), ([b"ab"], 3, "has 2 bytes"), ([b"ab", b"cd"], 3, "has 4 bytes")],
)
def test_an_upload_of_the_wrong_size_is_not_kept(scripted, stub, chunks, size, cause):
    with pytest.raises(grpc.RpcError, match=cause):
        stub.UploadMedia(pb.UploadMediaRequest(chunk=chunk, size=size) for chunk in chunks)
    assert not list((scripted.cache / "uploads-v1").iterdir())
