import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from telecine import RequestError
from tests.support.media import clip, decode_from_start
from tests.support.speech import sounding_clip


def test_speech_is_heard_at_its_time_and_only_once(tiny_server, say, tmp_path):
    sounds = {0: say("The red door is open."), 70: say("My brother plays the piano.")}
    video, growth = sounding_clip(tmp_path / "talk.mkv", sounds), tiny_server.watch()
    with ThreadPoolExecutor() as threads:
        transcript, *others = threads.map(tiny_server.client.transcribe, [video] * 3)
    first, second = transcript.segments
    assert "door is open" in first.text.lower()
    assert first.start < 1 < first.end < 10
    assert "plays the piano" in second.text.lower()
    assert 69 < second.start < 71 < second.end < 74
    assert transcript.model == "openai/whisper-tiny"
    assert [*others, tiny_server.client.transcribe(video)] == [transcript] * 3
    assert growth("telecine_transcripts_total", source="made") == 1

    for file in (tiny_server.cache / "transcripts-v1").iterdir():
        file.write_text("{damaged")
    assert tiny_server.client.transcribe(video) == transcript
    assert growth("telecine_transcripts_total", source="made") == 2


def test_no_sound_and_silence_have_no_segments(tiny_server, tmp_path):
    silent = sounding_clip(tmp_path / "silent.mkv", {0: np.zeros(50_000, np.int16)})
    for video in clip(tmp_path / "mute.mp4"), silent:
        assert tiny_server.client.transcribe(video).segments == []


def test_a_bad_file_is_named(tiny_server, tmp_path):
    (tmp_path / "a.mp4").write_text("no video")
    with pytest.raises(RequestError, match="not a readable video"):
        tiny_server.client.transcribe(tmp_path / "a.mp4")


def test_previews_are_the_frames_asked_for(tiny_server, tmp_path):
    video, growth = clip(tmp_path / "a.mp4"), tiny_server.watch()
    _, frames = decode_from_start(video)
    for index, jpeg in zip([40, 3], tiny_server.client.preview(video, [40, 3]), strict=True):
        picture = np.asarray(Image.open(io.BytesIO(jpeg)), int)
        assert min(frames, key=lambda other: np.abs(frames[other][0] - picture).sum()) == index
    assert Image.open(io.BytesIO(tiny_server.client.preview(video, [0], 96)[0])).size == (96, 80)
    assert growth("telecine_decodes_total") == 0
    for indices, cause in ([60], "no frame 60"), ([], "1 to 64"), ([-1], "cannot be sent"):
        with pytest.raises(RequestError, match=cause):
            tiny_server.client.preview(video, indices)
