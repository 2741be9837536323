"""Videos with a voice in them."""

from fractions import Fraction

import numpy as np
import pytest

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050


@pytest.fixture(scope="session")
def say():
    return speaker()


def speaker():
    """Returns a function from a text to its speech, as 16-bit samples at RATE."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    files = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: np.concatenate(
        [chunk.audio_int16_array for chunk in voice.synthesize(text, steady)]
    )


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
            size = audio.codec_context.frame_size or 1024
            for at in range(0, len(samples), size):
                piece = np.zeros((1, size), np.int16)
                piece[0, : len(samples) - at] = samples[at : at + size]
                frame = av.AudioFrame.from_ndarray(piece, "s16", "mono")
                frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                frame.pts = round(start * RATE) + at
                container.mux(audio.encode(frame))
        container.mux(audio.encode(None))
    return path
