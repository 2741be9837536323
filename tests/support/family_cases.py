"""Queries for a tiny checkpoint, and the comparison of its answers with plain transformers'."""

from dataclasses import replace

import pytest
from PIL import Image as Picture

from telecine import Image, Message, Query, Video
from tests.support.lookalikes import IMAGENET
from tests.support.media import ball, clip, decode_from_start
from tests.support.plain_transformers import reference_answers
from tests.support.tiny_families import SQUARE

TAKES_NO_VIDEO = "llava", "gemma3"
GENERAL = "llava_onevision", "llava_next_video", *TAKES_NO_VIDEO
# Without these options the two processors would take every frame. The general route needs none,
# because its test video is short. InternVL's video processor ships with a wrong size and wrong
# statistics, so it is also given those of the image processor.
VIDEO_OPTIONS = {
    "qwen2_5_vl": {"fps": 2},
    "internvl": {"num_frames": 32, "size": SQUARE, **IMAGENET},
}


def family_cases(name, model, folder):
    """Maps each kind of prompt that the architecture takes to a query and its reference answer."""
    # With full chroma, the pixel kernel starts from the same RGB as transformers does.
    count = 9 if name in GENERAL else 65
    video = Video(clip(folder / "clip.mp4", count, pixel_format="yuv444p"))
    ball("red", size=(300, 130)).save(folder / "wide.png")
    ball("blue", 40, size=(90, 170)).save(folder / "tall.png")
    wide, tall = Image(folder / "wide.png"), Image(folder / "tall.png")
    prompts = {"text": ["What happens?"]}
    if name != "gemma2":
        prompts["video"] = [video, "What happens in the video?"]
    if name not in ("gemma2", "llava_next_video"):  # vLLM gives the second no images.
        prompts["image"] = [wide, "What is it?"]
        prompts["mixed"] = ["See ", tall, video, " and ", wide, "Which picture shows it?"]
    if name == "llava_onevision":  # transformers tiles an image only if it is alone; vLLM, always.
        prompts["mixed"].remove(tall)

    def content(part):
        if isinstance(part, str):
            return [{"type": "text", "text": part}]
        if isinstance(part, Image) or name not in TAKES_NO_VIDEO:
            return [{"type": type(part).__name__.lower(), "path": part.source}]
        for number, (frame, _) in decode_from_start(part.source)[1].items():
            Picture.fromarray(frame).save(folder / f"{number}.png")
        return [{"type": "image", "path": folder / f"{number}.png"} for number in range(9)]

    jobs = [
        {
            "messages": [{"role": "user", "content": [c for p in parts for c in content(p)]}],
            "max_tokens": 3,
            "options": VIDEO_OPTIONS.get(name) if video in parts else None,
        }
        for parts in prompts.values()
    ]
    queries = [
        Query([Message(parts)], max_tokens=3, logprobs=5, return_prompt_token_ids=True)
        for parts in prompts.values()
    ]
    pairs = zip(queries, reference_answers(model, jobs), strict=True)
    return dict(zip(prompts, pairs, strict=True))


def assert_matches(answer, expected, tolerance):
    """Compares the prompt, and then each token and log-probability, with the reference answer.

    Where the reference's best tokens are within `tolerance` of each other, the answer may have any
    of those. If it takes another than the reference did, the comparison ends there, because the
    two then continue different texts.
    """
    assert answer.receipt.prompt_token_ids == expected["token_ids"]
    for token, likeliest in zip(answer.logprobs, expected["likeliest"], strict=False):
        reference = dict(likeliest)
        scores = {each.token_id: each.logprob for each in (token, *token.likeliest)}
        assert scores.keys() <= reference.keys()
        assert scores == pytest.approx({each: reference[each] for each in scores}, abs=tolerance)
        best_token, best_score = likeliest[0]
        assert reference[token.token_id] >= best_score - tolerance, "not the likeliest token"
        if token.token_id != best_token:
            return
    assert len(answer.logprobs) == len(expected["likeliest"])


def assert_parity(server, cases, tolerance):
    """Compares every case with its reference. Returns the sampler of the plain queries."""
    samplers = set()
    for query, expected in cases.values():
        listed = server.client.generate(query)
        assert {len(token.likeliest) for token in listed.logprobs} == {query.logprobs}
        assert_matches(listed, expected, tolerance)
        # With no alternatives to list, telecine's kernels sample in place of vLLM's sampler.
        plain = server.client.generate(replace(query, logprobs=0))
        assert_matches(plain, expected, tolerance)
        if _token_ids(plain) == _token_ids(listed):
            assert (plain.thinking, plain.text) == (listed.thinking, listed.text)
        samplers.add(plain.receipt.sampler)
    (sampler,) = samplers
    return sampler


def _token_ids(answer):
    return [token.token_id for token in answer.logprobs]
