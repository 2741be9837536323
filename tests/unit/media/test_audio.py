import numpy as np
import pytest

from telecine_media.audio import SAMPLE, SAMPLE_RATE
from telecine_media.backends.pyav.audio import write_audio
from telecine_media.errors import OverLimit
from tests.support.speech import RATE, sounding_clip

TONE = (np.sin(np.arange(RATE) * 0.1) * 9000).astype(np.int16)


def loud_seconds(video):
    (target := video.with_suffix(".pcm")).touch()
    write_audio(str(video), str(target))
    loud = np.flatnonzero(np.abs(np.fromfile(target, SAMPLE)) > 4000) / SAMPLE_RATE
    stretches = np.split(loud, np.flatnonzero(np.diff(loud) > 0.1) + 1)
    return [edge for stretch in stretches for edge in (stretch[0], stretch[-1])]


@pytest.mark.parametrize(
    ("name", "codec", "first_frame", "starts", "expected"),
    [
        ("gaps.mkv", "pcm_s16le", 0, [1, 5], [1, 2, 5, 6]),
        ("early.mkv", "pcm_s16le", 2, [1.5, 4], [0, 0.5, 2, 3]),
        ("late.ts", "mp2", 10, [11], [1, 2]),
        ("plain.mp4", "aac", 0, [0], [0, 1]),
    ],
)
def test_audio_is_timed_from_the_first_frame(tmp_path, name, codec, first_frame, starts, expected):
    video = sounding_clip(tmp_path / name, dict.fromkeys(starts, TONE), 4, first_frame, codec)
    assert loud_seconds(video) == pytest.approx(expected, abs=0.07)


def test_endless_audio_is_refused(tmp_path):
    with pytest.raises(OverLimit, match="over 24 hours"):
        loud_seconds(sounding_clip(tmp_path / "a.mkv", {0: TONE, 25 * 3600: TONE}))
