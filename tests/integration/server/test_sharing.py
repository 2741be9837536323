"""Each piece of work is done once."""

import pytest

from telecine import Message, Query, RequestError, Video
from tests.support.media import clip
from tests.support.servers import eventually, serving
from tests.support.tiny_model import REAL_MODEL


def test_six_questions_share_the_work_and_a_restart_repeats_none_of_it(
    vllm_server, start_vllm_server, tmp_path
):
    video = Video(clip(tmp_path / "clip.mp4", seed=14), frames=6)
    things = "a cat", "a dog", "a car", "a tree", "water", "color"
    queries = [Query([Message([video, f"Is there {x}?"])], choices=["Yes", "No"]) for x in things]

    def ask(server):
        growth = server.watch()
        results = sorted(server.client.evaluate(queries), key=lambda result: result.index)
        answers = [result.answer for result in results]
        prompt = growth("vllm:prompt_tokens_total")
        prefilled = prompt - growth("vllm:prompt_tokens_cached_total")
        # One whole prompt, and for the others their own text and the end of the video's last block.
        assert prefilled <= answers[0].receipt.prompt_tokens + 5 * (16 + 32) < prompt / 3
        assert growth("telecine_tokens_total", kind="cached_prompt") == prompt - prefilled
        return answers

    growth = vllm_server.watch()
    cold = ask(vllm_server)
    assert growth("telecine_decodes_total") == 1
    assert growth("telecine_encodes_total") == 1
    assert growth("telecine_frames_used_total") == 6
    assert growth("telecine_requests_total", method="UploadMedia") == 1
    assert sum(answer.receipt.media[0].visual_cache == "miss" for answer in cold) == 1

    eventually(lambda: growth("telecine_cache_bytes", tier="disk"))
    vllm_server.process.kill()
    vllm_server.process.wait()
    restarted = start_vllm_server()
    warm = ask(restarted)
    for name in "decodes", "encodes", "frames_decoded", "uploaded_bytes":
        assert restarted.metric(f"telecine_{name}_total") == 0
    assert restarted.metric("telecine_cache_hits_total", tier="disk") >= 1
    for before, after in zip(cold, warm, strict=True):
        assert after.choice_probabilities == pytest.approx(before.choice_probabilities, abs=0.005)


@pytest.mark.parametrize("name", ["cramped_server", "hybrid_server"])
def test_a_prefill_is_shared_only_under_one_cache_salt(request, server_pool, name, tmp_path):
    client = request.getfixturevalue(name).client
    message = Message([Video(clip(tmp_path / "clip.mp4", seed=15), 4), "a guess " * 8])

    def is_shared(salt):
        query = Query([message], max_tokens=1, cache_salt=salt)
        return client.generate(query).receipt.cached_prompt_tokens > 0

    salts = "ours", "theirs", "", "ours", "theirs", ""
    assert [is_shared(salt) for salt in salts] == [False] * 3 + [True] * 3


def test_other_frames_of_the_same_video_are_other_tokens(tiny_server, tmp_path):
    path = clip(tmp_path / "clip.mp4", seed=11)
    answers = [tiny_server.client.ask(Video(path, n), "?", max_tokens=1) for n in (2, 3, 2)]
    assert [a.receipt.media[0].visual_cache for a in answers] == ["miss", "miss", "device"]


def test_a_pixel_budget_gives_other_tokens_only_where_it_binds(tiny_server, tmp_path):
    videos = [Video(clip(tmp_path / "clip.mp4", seed=13), 2)]
    videos += [Video(videos[0].source, 2, max_pixels=budget) for budget in (10**6, 100)]
    answers = [tiny_server.client.ask(video, "?", choices=["A", "B"]) for video in videos]
    assert [a.receipt.media[0].visual_cache for a in answers] == ["miss", "device", "miss"]
    assert answers[0].choice_probabilities != answers[2].choice_probabilities


@pytest.mark.parametrize("decoder", ["dali", "decord"])
def test_a_named_decoder_gives_the_same_answer(transformers_server, tmp_path, decoder):
    """On real weights: random ones magnify the way that DALI spreads chroma."""
    video = Video(clip(tmp_path / "clip.webm", codec="libvpx-vp9"), 2)
    expected = transformers_server.client.ask(video, "Is it a photograph?", choices=["Yes", "No"])
    with serving(REAL_MODEL, "transformers", tmp_path, "--decoder", decoder) as server:
        answer = server.client.ask(video, "Is it a photograph?", choices=["Yes", "No"])
        assert answer.receipt.media[0].decoder == decoder
        assert server.metric("telecine_frames_used_total", decoder=decoder) == 2
        with pytest.raises(RequestError, match=f"{decoder} does not decode gif"):
            gif = clip(tmp_path / "a.gif", codec="gif", pixel_format="rgb8", options={})
            server.client.ask(Video(gif), "?")
    assert answer.receipt.media[0].plan == expected.receipt.media[0].plan
    assert answer.choice_probabilities == pytest.approx(expected.choice_probabilities, abs=0.02)


def test_planning_decodes_nothing_and_gives_the_frames_that_are_used(tiny_server, tmp_path):
    video, growth = Video(clip(tmp_path / "clip.mp4", seed=12)), tiny_server.watch()
    plan = tiny_server.client.plan(video)
    assert growth("telecine_frames_decoded_total") == 0
    assert (plan.frame_count, plan.duration_seconds, plan.width, plan.height) == (60, 6, 192, 160)
    assert plan.timestamps == [index / 10 for index in plan.frame_indices]
    assert tiny_server.client.ask(video, "?", max_tokens=1).receipt.media[0].plan == plan
