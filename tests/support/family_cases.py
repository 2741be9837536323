"""Queries for a tiny checkpoint, each with what plain transformers makes of it."""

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
# These processors would take every frame. The rest of the general route's videos are that short.
# InternVL's is also given its image processor's settings, in place of its own wrong ones.
VIDEO_OPTIONS = {
    "qwen2_5_vl": {"fps": 2},
    "internvl": {"num_frames": 32, "size": SQUARE, **IMAGENET},
}


def family_cases(name, model, folder):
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
    return {
        kind: (
            Query([Message(parts)], max_tokens=3, logprobs=5, return_prompt_token_ids=True),
            made,
        )
        for (kind, parts), made in zip(prompts.items(), reference_answers(model, jobs), strict=True)
    }


def assert_matches(answer, expected, tolerance):
    assert answer.receipt.prompt_token_ids == expected["token_ids"]
    assert answer.logprobs
    for token, likeliest in zip(answer.logprobs, expected["likeliest"], strict=False):
        theirs = dict(map(tuple, likeliest))
        ours = {each.token_id: each.logprob for each in token.likeliest}
        assert ours == pytest.approx({each: theirs.get(each) or 0 for each in ours}, abs=tolerance)
        if token.token_id != likeliest[0][0]:  # A near tie, after which the two answers part.
            break


def assert_parity(server, cases, tolerance):
    for query, expected in cases.values():
        answer = server.client.generate(query)
        assert_matches(answer, expected, tolerance)
        # With no alternatives to list, telecine's kernels sample in place of vLLM's.
        plain = server.client.generate(replace(query, logprobs=None))
        gaps = (one.likeliest[0].logprob - one.likeliest[1].logprob for one in answer.logprobs)
        assert plain.text == answer.text or min(gaps) < tolerance
    return plain.receipt.sampler
