"""The side-by-side benchmark's files, and the whole command at a toy size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from benchmarks.versus.inputs.copies import copy_videos
from benchmarks.versus.inputs.own_videos import own_videos
from telecine.evals.tasks.video_mme.dataset import read_dataset


def pictures(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray() for frame in container.decode(video=0)])


def test_copies_have_other_bytes_and_the_same_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (entry,) = read_dataset(own_videos("warm-up", [1])).entries
    first, again, second = (
        copy_videos([entry], tmp_path / str(number), stamp)[0].file
        for number, stamp in enumerate("aab")
    )
    assert first.read_bytes() == again.read_bytes() != second.read_bytes()
    assert np.array_equal(pictures(second), pictures(entry.file))
    (copied,) = read_dataset(tmp_path / "0").entries
    assert copied.questions == entry.questions
    assert copied.subtitles.read_text() == entry.subtitles.read_text()


@pytest.mark.full
def test_the_command_at_a_toy_size(tmp_path):
    command = [sys.executable, "-m", "benchmarks.versus", "--model", "tiny-qwen3-vl"]
    command += "--only", "cold", "subtitles", "images", "--systems", "telecine", "vllm-best"
    command += "--seconds", "1", "1", "1", "--frames", "2", "--repeats", "2"
    command += "--images", "2", "--answer-tokens", "20"
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = str(Path(__file__).parents[3])
    subprocess.run(command, cwd=tmp_path, env=env, check=True)

    summary = json.loads((tmp_path / "build/versus/results.json").read_text())
    cold, subtitles, images = (case["rows"] for case in summary["cases"])
    rows = cold["vllm-best"], subtitles["one-setting"], images["vllm-best"]
    assert [row["seconds"]["runs"] for row in rows] == [2, 2, 6]
    assert None not in [row["met"] for row in rows]
    assert [reply["output_tokens"] for reply in images["vllm-best"]["first_run"]] == [20, 20]
    assert cold["telecine"]["details"]["decoders_cpu_seconds"] > 0
    tokens = subtitles["both-settings"]["details"]
    assert tokens["prompt_tokens_with_subtitles"] > tokens["prompt_tokens_without_subtitles"]
    assert "vllm-best" in (tmp_path / "build/versus/results.svg").read_text()
