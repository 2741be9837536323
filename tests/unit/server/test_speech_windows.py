"""The voice detector, and the windows that are cut from what it finds."""

import io
import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from telecine_media.audio import SAMPLE_RATE
from telecine_server.asr.voice import FRAME, voice_probabilities
from telecine_server.asr.windows import plan_windows, sample_evenly
from tests.support.speech import music

RATE = SAMPLE_RATE / FRAME
# Runs of frames, each as its length and its probability of speech.
RUNS = st.lists(
    st.tuples(st.integers(1, 40) | st.integers(1, 2500), st.sampled_from([0.0, 0.6, 1.0])),
    min_size=1,
    max_size=12,
)


def track(*runs):
    return np.concatenate([np.full(frames, value, np.float32) for frames, value in runs])


@given(RUNS)
def test_windows_hold_all_the_speech_once_and_no_long_pause(runs):
    probabilities = track(*runs)
    windows = plan_windows(probabilities)
    assert all(first.stop <= second.start for first, second in pairwise(windows))
    held = np.zeros(len(probabilities), bool)
    for window in windows:
        assert 0 < len(window) <= 30 * RATE
        held[window.start : window.stop] = True
        voiced = np.flatnonzero(probabilities[window.start : window.stop])
        assert len(voiced)
        assert np.diff(voiced, prepend=0, append=len(window)).max() < 2.5 * RATE
    for (frames, value), end in zip(runs, np.cumsum([frames for frames, _ in runs]), strict=True):
        if value == 1 and frames > 0.2 * RATE:
            assert held[end - frames : end].all()


@pytest.mark.parametrize("run", [(3, 1.0), (500, 0.6)], ids=["brief", "doubtful"])
def test_a_sound_that_is_only_like_speech_has_no_window(run):
    assert plan_windows(track((100, 0), run, (100, 0))) == []


def test_long_speech_is_cut_in_a_pause():
    first, second = plan_windows(track((800, 1), (8, 0), (800, 1)))
    assert 800 < first.stop == second.start < 808


def test_the_language_is_sampled_by_the_length_of_the_speech():
    greeting, talk = range(30), range(100, 1000)
    assert sample_evenly([greeting, talk], 4) == {talk: 4}
    windows = [range(at, at + 100) for at in range(0, 1200, 100)]
    assert list(sample_evenly(windows, 4)) == windows[1::3]


def python(code, *arguments):
    """Runs in a new process, since imports are what is tested."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def test_the_probabilities_are_those_of_sileros_own_code(tmp_path):
    samples = np.concatenate([music(30), music(20)[::-1]])[:-77]
    samples.tofile(file := tmp_path / "audio")
    ours = np.concatenate(list(voice_probabilities(io.BytesIO(samples.tobytes()))))
    code = """
import sys, numpy, silero_vad
samples = (numpy.fromfile(sys.argv[1], "int16") / 2**15).astype("float32")
print(silero_vad.load_silero_vad(sequence=True).audio_forward(samples).tolist())
"""
    np.testing.assert_allclose(ours, python(code, file), atol=1e-5)


def test_the_detector_loads_on_first_use_and_leaves_torch_alone(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    code = """
import io, json, os, sys, torch
torch.set_num_threads(2)
from telecine_server.asr.transcripts import voice_probabilities
early = "onnxruntime" in sys.modules
list(voice_probabilities(io.BytesIO(b"ab" * 1000)))
print(json.dumps([early, torch.get_num_threads(), os.environ["ORT_DISABLE_TELEMETRY"]]))
"""
    assert python(code) == [False, 2, "1"]
