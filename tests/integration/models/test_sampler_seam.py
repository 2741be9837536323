"""telecine's kernels and vLLM's sampler side by side in vLLM's own batches."""

import json
from dataclasses import replace

import pytest

from telecine import Message, Query, Video
from tests.support.media import clip
from tests.support.servers import assert_refused, telecine

QWENS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
WRITTEN = {"max_tokens": 12, "logprobs": 0}
KINDS = [
    ("triton", WRITTEN),
    ("triton", WRITTEN | {"temperature": 1, "seed": 1}),
    ("triton", WRITTEN | QWENS | {"seed": 2}),
    ("triton", WRITTEN | {"temperature": 1.5, "min_p": 0.2, "seed": 3}),
    ("triton", {"choices": ["A", "B", "C"]}),
    ("vllm", WRITTEN | QWENS | {"presence_penalty": 1.5, "seed": 4}),
    ("vllm", WRITTEN | {"repetition_penalty": 2}),
    ("vllm", WRITTEN | {"logprobs": 3}),
]


def assert_alike(one, other):
    assert [token.token_id for token in one.logprobs] == [
        token.token_id for token in other.logprobs
    ]
    scores = [[token.logprob for token in answer.logprobs] for answer in (one, other)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert one.choice_probabilities == pytest.approx(other.choice_probabilities, abs=1e-3)


def together(server, queries):
    results = sorted(server.client.evaluate(queries, 128), key=lambda result: result.index)
    return [result.answer for result in results]


def test_each_request_gets_in_a_mixed_batch_what_it_gets_alone(cramped_server, tmp_path):
    video, growth = Video(clip(tmp_path / "clip.mp4", seed=71), 30), cramped_server.watch()
    parts = [[f"Say {n}"] if n % 2 else [video, f"Say {n}"] for n in range(len(KINDS))]
    queries = [Query([Message(p)], **options) for p, (_, options) in zip(parts, KINDS, strict=True)]
    answers = together(cramped_server, queries)
    assert [answer.receipt.sampler for answer in answers] == [sampler for sampler, _ in KINDS]
    for sampler in "triton", "vllm":
        count = sum(a.receipt.generated_tokens for a in answers if a.receipt.sampler == sampler)
        assert growth("telecine_sampled_tokens_total", sampler=sampler) == count
    assert growth("vllm:iteration_tokens_total_count") < growth("telecine_sampled_tokens_total") / 2
    for query, answer in zip(queries, answers, strict=True):
        assert_alike(answer, cramped_server.client.generate(query))


def test_a_preempted_request_goes_on_as_it_would_have(cramped_server, tmp_path):
    """Its followers share a video, so all are let in, and together they outgrow the KV cache."""
    video, growth = Video(clip(tmp_path / "clip.mp4", 90, seed=72), 90), cramped_server.watch()
    queries = [
        Query([Message([video, f"{n}" * 20])], max_tokens=40, logprobs=0, temperature=0.1, seed=n)
        for n in range(9)
    ]
    answers = together(cramped_server, queries)
    assert growth("vllm:num_preemptions_total") > 0
    for query, answer in [*zip(queries, answers, strict=True)][-2:]:
        assert_alike(answer, cramped_server.client.generate(query))


def test_a_batch_too_large_to_fuse_gives_the_same_tokens(hybrid_server):
    query = Query([Message("Go on")], max_tokens=6, logprobs=0, thinking=False)
    alone = hybrid_server.client.generate(query)
    for answer in together(hybrid_server, [query] * 80):
        assert answer.receipt.sampler == "triton"
        assert answer.logprobs[0].token_id == alone.logprobs[0].token_id


def test_unseeded_samples_differ(cramped_server):
    query = Query([Message("Go on")], max_tokens=6, temperature=1)
    assert len({answer.text for answer in together(cramped_server, [query] * 4)}) == 4
    assert len({a.text for a in together(cramped_server, [replace(query, seed=5)] * 4)}) == 1


def test_the_command_line_has_each_option(cramped_server, tmp_path):
    def ask(*options):
        where = "--server", cramped_server.address, "--max-tokens", 4
        return telecine("ask", video, "What?", *where, *options)

    video = clip(tmp_path / "clip.mp4", 4)
    options = {**QWENS, "min_p": 0.01, "presence_penalty": 1, "repetition_penalty": 1.1, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = json.loads(ask(*flags, "--logprobs", 2, "--stop", "never", "--json").stdout)
    query = Query([Message([Video(video), "What?"])], max_tokens=4, **options)
    assert printed["text"] == cramped_server.client.generate(query).text
    assert [len(token["likeliest"]) for token in printed["logprobs"]] == [2] * 4
    assert_refused(ask("--top-p", 1.5), "top_p must be")
