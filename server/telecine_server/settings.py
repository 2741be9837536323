"""What `telecine serve` was asked for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    model: str
    speech_model: str
    engine: str
    sampler: str
    decoder: str
    dtype: str
    max_model_len: int | None
    listen: str
    metrics: str
    cache_dir: Path
    media_roots: list[Path]
    device_cache_bytes: int
    host_cache_bytes: int
    disk_cache_bytes: int
    upload_bytes: int
