"""Whisper, run greedily by transformers, so that the same audio always gives the same text."""

import logging
import zlib
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from telecine_media.audio import SAMPLE_RATE
from telecine_server.asr.segments import SpeechSegment
from telecine_server.asr.windows import Window

log = logging.getLogger(__name__)

# The thresholds of Whisper's own decoder, for audio without speech and for text that loops.
_NO_SPEECH = 0.6
_LOG_PROBABILITY = -1.0
_COMPRESSION = 2.4
_GPU_BATCH, _CPU_BATCH = 8, 4
_WORKING_BYTES = 2 * 2**30


class Whisper:
    """A loaded Whisper model: on the GPU if its share has room, and otherwise on the CPU."""

    def __init__(self, folder: Path, device: torch.device, device_bytes: int) -> None:
        """`device_bytes` is its share of the GPU's memory."""
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        if device.type == "cuda" and device_bytes < weights + _WORKING_BYTES:
            log.warning("the GPU has no room left for the speech model, which runs on the CPU")
            device = torch.device("cpu")
        on_gpu = device.type == "cuda"
        self.batch_size = _GPU_BATCH if on_gpu else _CPU_BATCH
        self._processor = WhisperProcessor.from_pretrained(folder)
        self._model = WhisperForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float16 if on_gpu else torch.float32, use_safetensors=True
        ).to(device)
        encoder = self._model.get_encoder()
        encoder.forward = _cache_last_call(encoder.forward)

    @torch.inference_mode()
    def detect_language(self, windows: Sequence[Window], weights: Sequence[int]) -> str | None:
        """The likeliest language over all the windows, or None if the model knows only English."""
        config = self._model.generation_config
        if not getattr(config, "is_multilingual", False):
            return None
        start = torch.full((len(windows), 1), config.decoder_start_token_id)
        logits = self._model(
            self._inputs(windows)["input_features"],
            decoder_input_ids=start.to(self._model.device),
            use_cache=False,
        ).logits
        languages: dict[str, int] = config.lang_to_id
        probabilities = logits[:, 0].float().cpu()[:, list(languages.values())].softmax(-1)
        votes = torch.tensor(weights, dtype=torch.float32) @ probabilities
        return list(languages)[int(votes.argmax())]

    @torch.inference_mode()
    def transcribe(self, windows: Sequence[Window], language: str | None) -> list[SpeechSegment]:
        generated = self._model.generate(
            **self._inputs(windows),
            language=language,
            task="transcribe" if language else None,
            return_timestamps=True,
            return_segments=True,
            temperature=0.0,
            num_beams=1,
            no_speech_threshold=_NO_SPEECH,
            logprob_threshold=_LOG_PROBABILITY,
        )
        segments = []
        for window, pieces in zip(windows, generated["segments"], strict=True):
            previous = ""
            for piece in pieces:
                text = self._processor.decode(piece["tokens"], skip_special_tokens=True).strip()
                start, end = (min(float(piece[edge]), window.seconds) for edge in ("start", "end"))
                if text and text != previous and start < end and not _is_repetitive(text):
                    start, end = (round(window.start + edge, 3) for edge in (start, end))
                    segments.append(SpeechSegment(start=start, end=end, text=text))
                previous = text
        return segments

    def _inputs(self, windows: Sequence[Window]) -> Any:
        return self._processor(
            [window.samples for window in windows],
            sampling_rate=SAMPLE_RATE,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)


def _cache_last_call(encode: Callable[..., Any]) -> Callable[..., Any]:
    """Reuses the encoder's last result for the same input.

    A batch is encoded up to three times: for its language, its text, and the test for speech.
    """
    last: tuple[torch.Tensor, Any] | None = None

    @wraps(encode)
    def once(input_features: torch.Tensor, **options: Any) -> Any:
        nonlocal last
        if not (last and torch.equal(last[0], input_features)):
            last = input_features.clone(), encode(input_features, **options)
        return last[1]

    return once


def _is_repetitive(text: str) -> bool:
    return len(text.encode()) > _COMPRESSION * len(zlib.compress(text.encode()))
