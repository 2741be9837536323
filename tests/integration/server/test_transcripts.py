import io
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blake3 import blake3
from PIL import Image

from telecine import RequestError
from telecine_server.models.checkpoint import Checkpoint, digest
from tests.support.media import clip, decode_from_start
from tests.support.speech import RATE, at_level, mixed, music, noise, sounding_clip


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


def test_a_video_without_speech_has_no_segments(tiny_server, tmp_path):
    tone = at_level(np.sin(np.arange(10 * RATE) * 0.1), -20)
    sounds = {"silence": 0 * tone, "tone": tone, "noise": noise(40), "music": music(40)}
    for name, sound in sounds.items():
        video = sounding_clip(tmp_path / f"{name}.mkv", {0: sound})
        assert tiny_server.client.transcribe(video).segments == [], name
    assert tiny_server.client.transcribe(clip(tmp_path / "mute.mp4")).segments == []


@pytest.mark.parametrize(
    ("background", "decibels"),
    [(music(70), -22), (noise(70), -18), (np.zeros(70 * RATE), -60)],
    ids=["music", "noise", "quiet"],
)
def test_only_the_speech_gets_text(tiny_server, say, tmp_path, background, decibels):
    lines = {12: "door is open", 28.8: "plays the piano", 55: "after the storm"}
    sentences = "The red door is open.", "My brother plays the piano.", "We left after the storm."
    sounds = {at: at_level(say(each), decibels) for at, each in zip(lines, sentences, strict=True)}
    video = sounding_clip(tmp_path / "a.mkv", {0: mixed(background, sounds)})
    segments = tiny_server.client.transcribe(video).segments
    for segment, (start, words) in zip(segments, lines.items(), strict=True):
        assert words in segment.text.lower()
        end = start + len(sounds[start]) / RATE
        assert (segment.start, segment.end) == pytest.approx((start, end), abs=0.6)


def test_no_word_is_lost_where_long_speech_is_cut(tiny_server, say, tmp_path):
    days = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
    colours = "red", "green", "yellow"
    said = [(colour, day) for colour in colours for day in days]
    sound = np.concatenate([say(f"He painted a {colour} door on {day}.") for colour, day in said])
    assert len(sound) > 31 * RATE
    segments = tiny_server.client.transcribe(sounding_clip(tmp_path / "a.mkv", {0: sound})).segments
    text = " ".join(segment.text for segment in segments)
    assert re.findall(r"(\w+) door on (\w+)", text) == said
    assert segments[-1].end == pytest.approx(len(sound) / RATE, abs=0.6)


def test_the_language_is_that_of_most_of_the_speech(tiny_server, say, tmp_path):
    """Whisper takes this sentence, played backwards, for Dutch."""
    babble = say("Good morning everyone, and welcome to this long walk around the harbour.")[::-1]
    english = say("The old farmer carried the heavy box. " * 2 + "My brother plays the piano. " * 2)

    def words(name, sounds):
        video = sounding_clip(tmp_path / name, sounds)
        segments = tiny_server.client.transcribe(video).segments
        return set(re.findall(r"\w+", " ".join(each.text for each in segments).lower()))

    dutch = {"maar", "weer", "het", "een", "niet", "gewoon"}
    assert words("alone.mkv", {0: music(35), 40: babble}) & dutch
    together = words("together.mkv", {0: music(35), 40: babble, 80: english})
    assert {"farmer", "piano"} <= together
    assert not together & dutch


def test_the_releases_transcripts_are_made_again(tiny_server, tmp_path):
    video = sounding_clip(tmp_path / "a.mkv", {0: music(3)})
    released = Checkpoint("openai/whisper-tiny").digest()
    key = digest([blake3(video.read_bytes()).hexdigest(), released])
    (folder := tiny_server.cache / "transcripts-v1").mkdir(exist_ok=True)
    (folder / f"{key}.json").write_text('{"segments": [{"end": 3.0, "text": "Thank you."}]}')
    transcript = tiny_server.client.transcribe(video)
    assert transcript.segments == []
    assert transcript.model_digest != released  # A run resumes only with the digest it recorded.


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
