"""telecine's kernels and vLLM's sampler side by side in vLLM's own batches."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations, cycle, islice

import psutil
import pytest

from telecine import Message, Query, Video
from telecine_kernels.sampling import ROW_BLOCKS
from tests.support.media import clip
from tests.support.servers import assert_refused, eventually, telecine

# Summing in another order can move a bfloat16 logit of 4 to 8 by this much.
BFLOAT16_STEP = 2**-5
QWEN_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
TEXT = {"max_tokens": 12, "logprobs": 0}
KINDS = [
    ("triton", TEXT),
    ("triton", TEXT | {"temperature": 1, "seed": 1}),
    ("triton", TEXT | QWEN_SAMPLING | {"seed": 2}),
    ("triton", TEXT | {"temperature": 1.5, "min_p": 0.2, "seed": 3}),
    ("triton", {"choices": ["A", "B", "C"]}),
    ("vllm", TEXT | QWEN_SAMPLING | {"presence_penalty": 1.5, "seed": 4}),
    ("vllm", TEXT | {"repetition_penalty": 2}),
    ("vllm", TEXT | {"logprobs": 3}),
]


def assert_alike(one, other, tolerance=1e-3):
    assert [token.token_id for token in one.logprobs] == [
        token.token_id for token in other.logprobs
    ]
    scores = [[token.logprob for token in answer.logprobs] for answer in (one, other)]
    assert scores[0] == pytest.approx(scores[1], abs=tolerance)
    assert one.choice_probabilities == pytest.approx(other.choice_probabilities, abs=tolerance)


def together(server, queries):
    results = sorted(server.client.evaluate(queries, 128), key=lambda result: result.index)
    return [result.answer for result in results]


def all_at_once(server, queries):
    """Like `together`, but pauses vLLM's engine until every query has been sent to it."""

    def have_all_arrived():
        page = server.metrics()
        waiting = page.total("telecine_requests_queued")
        return page.total("telecine_requests_in_flight") == len(queries) and not waiting

    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = (child for child in children if "EngineCor" in child.name())
    with ThreadPoolExecutor(1) as thread:
        engine.suspend()
        try:
            answers = thread.submit(together, server, queries)
            eventually(have_all_arrived)
        finally:
            engine.resume()
        return answers.result()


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
    """The queries share a video, so all are admitted, and together they outgrow the KV cache.

    The nine prompts nearly fill it, and each needs another block a few tokens into its answer.
    """
    video, growth = Video(clip(tmp_path / "clip.mp4", 90, seed=72), 90), cramped_server.watch()
    queries = [
        Query([Message([video, f"{n}" * 34])], max_tokens=10, logprobs=0, temperature=0.1, seed=n)
        for n in range(9)
    ]
    answers = all_at_once(cramped_server, queries)
    assert growth("vllm:num_preemptions_total") > 0
    for query, answer in zip(queries, answers, strict=True):
        assert_alike(answer, cramped_server.client.generate(query))


def test_a_batch_too_large_to_fuse_gives_the_same_tokens(hybrid_server):
    rows, length = ROW_BLOCKS[-1] + 2, 3
    # These get different tokens, and none of the tokens is near a tie.
    prompts = "Yes", "Red", "Why? " * 4
    distinct = [Query([Message(p)], max_tokens=length, logprobs=0, thinking=False) for p in prompts]
    alone = [hybrid_server.client.generate(query) for query in distinct]
    # A row that got another's result would be noticed.
    for one, other in combinations(alone, 2):
        with pytest.raises(AssertionError):
            assert_alike(one, other, 2 * BFLOAT16_STEP)

    growth = hybrid_server.watch()
    answers = all_at_once(hybrid_server, list(islice(cycle(distinct), rows)))
    assert [answer.receipt.generated_tokens for answer in answers] == [length] * rows
    assert growth("telecine_sampled_tokens_total", sampler="triton") == rows * length
    # Each request sampled in `length` steps in a row. With fewer than twice that many steps in
    # all, every request was in the middle one.
    assert growth("vllm:num_preemptions_total") == 0
    assert growth("vllm:iteration_tokens_total_count") < 2 * length
    for answer, expected in zip(answers, cycle(alone)):
        assert_alike(answer, expected, BFLOAT16_STEP)


def test_unseeded_samples_differ(cramped_server):
    query = Query([Message("Go on")], max_tokens=6, temperature=1)
    assert len({answer.text for answer in together(cramped_server, [query] * 4)}) == 4
    assert len({a.text for a in together(cramped_server, [replace(query, seed=5)] * 4)}) == 1


def test_the_command_line_has_each_option(cramped_server, tmp_path):
    def ask(*options):
        where = "--server", cramped_server.address, "--max-tokens", 4
        return telecine("ask", video, "What?", *where, *options)

    video = clip(tmp_path / "clip.mp4", 4)
    options = {
        **QWEN_SAMPLING,
        "min_p": 0.01,
        "presence_penalty": 1,
        "repetition_penalty": 1.1,
        "seed": 3,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = json.loads(ask(*flags, "--logprobs", 2, "--stop", "never", "--json").stdout)
    query = Query([Message([Video(video), "What?"])], max_tokens=4, **options)
    assert printed["text"] == cramped_server.client.generate(query).text
    assert [len(token["likeliest"]) for token in printed["logprobs"]] == [2] * 4
    assert_refused(ask("--top-p", 1.5), "top_p must be")
