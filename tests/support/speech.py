"""Videos with a voice in them."""

import os
from fractions import Fraction

import numpy as np
import pytest

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050


@pytest.fixture(scope="session")
def say():
    return speaker()


def speaker(language=None):
    """Returns a function from a text to its speech, as 16-bit samples at RATE.

    The voice is American, and speaks any other `language` with a strong accent.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Piper runs on ONNX Runtime.
    from huggingface_hub import hf_hub_download
    from piper_tts import PiperVoice, SynthesisConfig

    files = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    voice.config.espeak_voice = language or voice.config.espeak_voice
    return lambda text: np.concatenate(
        [chunk.audio_int16_array for chunk in voice.synthesize(text, steady)]
    )


def at_level(samples, decibels):
    """Scales the samples so that their root mean square is that far from full scale."""
    scale = 2**15 * 10 ** (decibels / 20) / np.sqrt(np.mean(np.square(samples, dtype=float)))
    return np.round(samples * scale).clip(-(2**15), 2**15 - 1).astype(np.int16)


def noise(seconds):
    return at_level(np.random.default_rng(0).normal(size=seconds * RATE), -30)


def music(seconds):
    """Plucked chords, two a second, over a drum."""
    random, time = np.random.default_rng(0), np.arange(RATE // 2) / RATE
    beats = []
    for root in random.choice([0, 5, 7, 9], 2 * seconds):
        notes = 220 * 2 ** ((root + np.array([-12, 0, 4, 7, random.choice([12, 14, 16])])) / 12)
        chord = sum(np.sin(2 * np.pi * note * n * time) / n for note in notes for n in (1, 2, 3))
        drum = random.normal(size=len(time)) * np.exp(-40 * time)
        beats.append(chord * np.exp(-4 * time) + 2 * drum)
    return at_level(np.concatenate(beats), -30)


def mixed(background, sounds):
    """Lays `sounds`, which maps a start time to samples, over the background."""
    track = background.astype(np.int32)
    for start, samples in sounds.items():
        first = round(start * RATE)
        track[first : first + len(samples)] += samples
    return track.clip(-(2**15), 2**15 - 1).astype(np.int16)


def sounding_clip(path, sounds, seconds=4, first_frame=0, codec="pcm_s16le"):
    """Writes a video with an audio track.

    `sounds` maps a start time, on the container's clock, to samples. The gaps have no packets.
    """
    import av  # Here, so that the GPU tests run on a host without PyAV.

    from tests.support.media import textured_frames

    with av.open(path, "w") as container:
        video = container.add_stream("libx264", rate=1, width=192, height=160)
        audio = container.add_stream(codec, rate=RATE, layout="mono")
        for second, picture in enumerate(textured_frames(seconds)):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts = first_frame + second
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        for start, samples in sounds.items():
            size = audio.cctx.frame_size or 1024
            for at in range(0, len(samples), size):
                piece = np.zeros((1, size), np.int16)
                piece[0, : len(samples) - at] = samples[at : at + size]
                frame = av.AudioFrame.from_ndarray(piece, "s16", "mono")
                frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                frame.pts = round(start * RATE) + at
                container.mux(audio.encode(frame))
        container.mux(audio.encode(None))
    return path
