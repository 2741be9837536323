"""What `telecine serve` was asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    model: str
    speech_model: str
    engine: str
    sampler: str
    decoder: str
    dtype: str
    revision: str | None
    trust_remote_code: bool
    lora: str | None
    vllm_options: dict[str, Any]
    video_options: dict[str, Any]
    image_options: dict[str, Any]
    max_model_len: int | None
    listen: str
    metrics: str
    token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    drain_seconds: float
    decode_timeout: float
    cache_dir: Path
    media_roots: list[Path]
    device_cache_bytes: int
    host_cache_bytes: int
    disk_cache_bytes: int
    upload_bytes: int
    replicas_on_host: int = 1  # That share its memory.
