"""`telecine eval video-mme` over gRPC gives the CPU path's answers on the CUDA path."""

import os
import re

import pytest
import torch

from tests.support import cuda_stand_in, nvdec_stand_in
from tests.support.cuda_stand_in import events
from tests.support.evals import records
from tests.support.media import clip, colour_bars
from tests.support.servers import serving, telecine
from tests.support.tiny_model import REAL_MODEL

QUESTIONS = (
    "What is shown?,A person,An animal,A building,A toy,A",
    "Where is it?,Indoors,Outdoors,In space,Under water,B",
)
# The stand-in's vLLM is the CPU build, and needs these whatever the server's device.
CPU_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# In 4:4:4 or 10 bits.
NOT_FOR_NVDEC = "imageio_cockatoo", "media3_hdr10-av1", "media3_sample_edit_list"
LOG_LINE = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ INFO .*")


def cuda_environment(folder):
    """The GPU if there is one. Otherwise both stand-ins, a 40 GB card, and no CUDA toolkit."""
    if torch.cuda.is_available():
        return dict(os.environ)
    env = os.environ | nvdec_stand_in.environment(folder / "driver") | CPU_VLLM
    return env | cuda_stand_in.environment(folder / "events", 39.4) | {"CUDA_HOME": str(folder)}


def evaluate(server, videos, folder):
    rows = [f"{video},{question}" for video in videos for question in QUESTIONS]
    (folder / "questions.csv").write_text("\n".join(["video,question,A,B,C,D,answer", *rows]))
    options = "--out", folder / "run", "--server", server.address, "--choices", "--frames", 2
    run = telecine("eval", "video-mme", folder / "questions.csv", "--preview-frames", 2, *options)
    assert run.returncode == 0, run.stderr
    return {record["id"]: record["answer"] for record in records(folder / "run")}


def on_both_paths(model, videos, decoder, tmp_path, capfd):
    """The answers on the CUDA path and on the CPU's, and what the first server logged."""
    cuda, cpu = tmp_path / "cuda", tmp_path / "cpu"
    cuda.mkdir(), cpu.mkdir()
    env = cuda_environment(cuda)
    eager = () if torch.cuda.is_available() else ("--vllm-option", "enforce_eager=true")
    capfd.readouterr()
    with serving(model, "vllm", cuda, "--decoder", decoder, *eager, env=env) as server:
        assert server.client.info().device != "cpu"
        ours, log = evaluate(server, videos, cuda), capfd.readouterr().err
    with serving(
        model, "transformers", cpu, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ) as server:
        return ours, evaluate(server, videos, cpu), log


def assert_same_answers(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        answer, chances = ours[name], expected["choice_probabilities"]
        assert answer["receipt"]["prompt_tokens"] == expected["receipt"]["prompt_tokens"]
        assert answer["receipt"]["media"][0]["plan"] == expected["receipt"]["media"][0]["plan"]
        assert answer["choice_probabilities"] == pytest.approx(chances, abs=tolerance), name
        # Only a choice that the CPU path puts within the tolerance of its best may take its place.
        assert chances[answer["text"]] >= max(chances.values()) - tolerance
    # The tolerance is fine enough to tell the videos apart.
    first = [answer["choice_probabilities"]["A"] for _, answer in sorted(theirs.items())][::2]
    assert max(first) - min(first) > 2 * tolerance


def real_videos(data, decoder):
    left_out = ("SOURCES", *NOT_FOR_NVDEC) if decoder == "nvdec" else ("SOURCES",)
    return sorted(path for path in (data / "videos").iterdir() if path.stem not in left_out)


@pytest.mark.parametrize("decoder", ["nvdec", pytest.param("auto", marks=pytest.mark.full)])
def test_qwen3_vl(request, checkpoint, tmp_path, capfd, decoder):
    """With the published settings and real videos if they are here, and else generated ones."""
    if os.environ.get("TELECINE_TEST_DATA"):
        model = request.getfixturevalue("published")("qwen3_vl")
        videos = real_videos(request.getfixturevalue("real_data"), decoder)
    else:
        model = checkpoint("qwen3_vl")
        videos = [clip(tmp_path / f"{seed}.mp4", seed=seed) for seed in range(3)]
        videos.append(colour_bars(tmp_path / "bars.mp4", "bt709", False, "libx264"))
    ours, theirs, log = on_both_paths(model, videos, decoder, tmp_path, capfd)
    decoders = {answer["receipt"]["media"][0]["decoder"] for answer in ours.values()}
    assert decoder == "auto" or decoders == {"nvdec", ""}  # A second question decodes nothing.
    assert len(ours) == 2 * len(videos)
    # The kernel rounds colours otherwise than FFmpeg, which random weights feel on a flat picture.
    assert_same_answers(ours, theirs, 0.06)

    assert [line for line in log.splitlines() if not LOG_LINE.fullmatch(line)] == []
    steps = "GPU memory: ", "vLLM is loading the weights", "runs in bfloat16", "the context holds"
    assert all(step in log for step in steps), log
    if not torch.cuda.is_available():
        assert any(event.kind == events.TO_HOST for event in events.read(tmp_path / "cuda/events"))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_smolvlm2_with_its_real_weights(real_data, tmp_path, capfd):
    videos = real_videos(real_data, "auto")
    ours, theirs, log = on_both_paths(REAL_MODEL, videos, "auto", tmp_path, capfd)
    # float16 against float32. The gap depends on the thread count, and is 0.021 with one thread.
    assert_same_answers(ours, theirs, 0.025)
    assert "runs in float16, cast from float32" in log
