"""The server gives the model's own answers: those of its processor and plain transformers."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from telecine import Image, Message, Query, Video
from tests.support.media import ball, ball_clip, clip
from tests.support.plain_transformers import reference_answers
from tests.support.servers import eventually, serving
from tests.support.shared_servers import TIER_BYTES
from tests.support.tiny_model import REAL_MODEL

# A model that is sure gives the same probabilities whatever its input, so this leaves it in doubt.
QUESTION = "What is shown?\nA. A person\nB. An animal\nC. A building\nD. A toy\nThe best answer is:"
LETTERS = list("ABCD")
TOLERANCE = 0.05


def query(*parts, **options):
    options = options or {"choices": LETTERS}
    return Query([Message(parts)], return_prompt_token_ids=True, **options)


def references(queries):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": type(part).__name__.lower(), "path": part.source}

    cases = [
        {
            "messages": [
                {"role": message.role, "content": [content(part) for part in message.parts]}
                for message in each.messages
            ],
            "choices": each.choices,
            "max_tokens": each.max_tokens,
        }
        for each in queries.values()
    ]
    answers = reference_answers(REAL_MODEL, cases)
    return dict(zip(queries, zip(queries.values(), answers, strict=True), strict=True))


def assert_parity(client, query, expected):
    answer = client.generate(query)
    assert answer.receipt.prompt_token_ids == expected["token_ids"]
    if query.choices:
        assert answer.choice_probabilities == pytest.approx(
            expected["probabilities"], abs=TOLERANCE
        )
        assert answer.choice_probabilities[answer.text] == max(answer.choice_probabilities.values())
    else:
        assert answer.text == expected["text"]
    return answer


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    video = Video(ball_clip(folder / "ball.mp4", "orange"))
    for colour in "red", "blue":
        ball(colour, size=(800, 190)).save(folder / f"{colour}.png")
    red, blue = Image(folder / "red.png"), Image(folder / "blue.png")
    turns = [
        Message("Be brief.", "system"),
        Message([video, "What is the shape?"]),
        Message("A circle.", "assistant"),
        Message("And its color?"),
    ]
    return references(
        {
            "video": query(video, QUESTION),
            "other video": query(Video(clip(folder / "texture.mp4", 30)), QUESTION),
            "tiers": query(Video(ball_clip(folder / "tiers.mp4", "purple")), QUESTION),
            "digits": query(video, "How many circles are there?", choices=["1", "2", "3", "One"]),
            "written": query(video, "What color is the circle?", max_tokens=12),
            "text": query("What is the capital of France?", max_tokens=12),
            "image": query(red, QUESTION),
            "images": query("First", red, "then", blue, "Last color?", choices=["Red", "Blue"]),
            "turns": Query(turns, choices=["Orange", "Yellow"], return_prompt_token_ids=True),
        }
    )


@pytest.mark.parametrize(
    "name", ["video", "other video", "digits", "written", "text", "image", "images", "turns"]
)
def test_each_kind_of_request(server, cases, name):
    assert_parity(server.client, *cases[name])


@pytest.mark.xdist_group("smolvlm")  # In the other worker, it would sit waiting for `cases`.
def test_the_tolerance_tells_videos_apart(cases):
    one, other = (cases[name][1]["probabilities"] for name in ("video", "other video"))
    assert one != pytest.approx(other, abs=TOLERANCE)


def test_cold_and_from_each_tier(server, cases):
    def ask(name):
        (media,) = assert_parity(server.client, *cases[name]).receipt.media
        return media

    def crowd_out(tier):
        """Asks about other media until the tier cannot hold them and the video together.

        Other tests have encoded these already, and a hit on disk is copied to the faster tiers.
        """
        tokens, others = cold.visual_tokens, iter(["video", "other video", "image"])
        while tokens * bytes_per_token <= TIER_BYTES[tier]:
            tokens += ask(next(others)).visual_tokens

    growth = server.watch()
    cold = ask("tiers")
    eventually(lambda: growth("telecine_cache_bytes", tier="disk"))
    bytes_per_token = growth("telecine_cache_bytes", tier="disk") / cold.visual_tokens
    assert [cold.visual_cache, ask("tiers").visual_cache] == ["miss", "device"]
    for tier, below in ("device", "host"), ("host", "disk"):
        growth = server.watch()
        crowd_out(tier)
        assert growth("telecine_cache_evictions_total", tier=tier)
        assert ask("tiers").visual_cache == below


def test_the_kernel_answers_choices_inside_vllm(vllm_server, cases):
    growth = vllm_server.watch()
    assert assert_parity(vllm_server.client, *cases["video"]).receipt.sampler == "triton"
    assert growth("telecine_sampled_tokens_total", sampler="triton") == 1
    assert growth("telecine_sampled_tokens_total", sampler="vllm") == 0


def test_choices_are_right_in_a_batch_with_written_answers(vllm_server, cases):
    def tokens_beyond_one_a_step():
        """vLLM counts each step that samples. A step with two tokens had two requests in it."""
        now = vllm_server.metrics()
        tokens = now.growth_since(idle, "vllm:generation_tokens_total")
        return tokens - now.growth_since(idle, "vllm:iteration_tokens_total_count")

    eventually(lambda: vllm_server.metric("vllm:num_requests_running") == 0)
    idle = vllm_server.metrics()
    count = query("Count from 1 to 500: 1, 2, 3,", max_tokens=2000)
    with closing(vllm_server.client.stream(count)) as writing:
        next(writing)
        answers = [assert_parity(vllm_server.client, *cases[name]) for name in ("video", "image")]
        # The two were asked one after the other, so each shared its step with the written answer.
        eventually(lambda: tokens_beyond_one_a_step() == 2, seconds=10)
    assert {answer.receipt.sampler for answer in answers} == {"triton"}


def test_without_triton_vllm_gives_the_same_answer(vllm_server, cases, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "VLLM_USE_V2_MODEL_RUNNER": "0"}
    with serving(REAL_MODEL, "auto", tmp_path, env=env) as plain:
        for name in "video", "digits":
            answer = assert_parity(plain.client, *cases[name])
            assert answer.receipt.sampler == "vllm"
            ours = vllm_server.client.generate(cases[name][0]).choice_probabilities
            assert answer.choice_probabilities == pytest.approx(ours, abs=0.02)


@pytest.fixture(scope="session")
def long_case(tmp_path_factory):
    real = Path(os.environ.get("TELECINE_TEST_DATA", ""), "videos")
    path = real / "intel_one-by-one-person-detection.mp4"
    if not path.exists():
        path = clip(tmp_path_factory.mktemp("long") / "long.mp4", 800)
    return references({"long": query(Video(path), QUESTION)})["long"]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_models_full_64_frames(server, long_case):
    answer = assert_parity(server.client, *long_case)
    assert len(answer.receipt.media[0].plan.frame_indices) == 64
    samplers = {"vllm": "triton", "transformers": "transformers"}
    assert answer.receipt.sampler == samplers[server.client.info().engine]


SHORT_REAL_VIDEOS = ["media3_sample_edit_list.mp4"]
OTHER_REAL_VIDEOS = [
    "imageio_cockatoo.mp4",
    "intel_book.mkv",
    "media3_bbb_642x642_768kbps_30fps_vp9.webm",
    "media3_hdr10-av1.mp4",
    "media3_mv_with_2_top_shots.mp4",
    "media3_sample_fragmented.mp4",
    "torchcodec_nasa_13013.mp4",
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "names",
    [SHORT_REAL_VIDEOS, pytest.param(OTHER_REAL_VIDEOS, marks=pytest.mark.full)],
    ids=["short", "others"],
)
def test_real_videos(vllm_server, transformers_server, real_data, names):
    queries = {name: query(Video(real_data / "videos" / name), QUESTION) for name in names}
    for case in references(queries).values():
        for server in vllm_server, transformers_server:
            assert_parity(server.client, *case)
