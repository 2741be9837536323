"""The server's settings with their defaults, and the limits on a request."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from telecine_media.host import usable_memory

GB = 10**9

# Limits on one request. Those on a file and its frames are in `telecine_media.limits`.
MAX_PARTS = 1024
MAX_CHOICES = 64
MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LOCATED = 4096
MAX_CACHE_SALT_LENGTH = 256
MAX_KEPT_FRAME_BYTES = 8 * 2**30  # For one video on the general route.
UPLOAD_STALL_TIMEOUT_S = 60

DEFAULT_MAX_TOKENS = 256
THINKING_MAX_TOKENS = 8192  # The default where the model may think, as in the benchmarks.


@dataclass(frozen=True)
class SchedulerConfig:
    """How much work the server takes on at once. `Scheduler` describes each gate."""

    max_open_calls: int = 8192
    max_requests_per_stream: int = 256
    max_accepted_requests: int = 4096
    # Accepted beyond that maximum, from connections that have no other request.
    spare_requests: int = 256
    max_running_requests: int = 256
    # For running requests' embeddings. The engine's copy of them takes as much again.
    host_memory_share: float = 0.2
    max_concurrent_decodes: int = 4  # Of videos, and as many of images.
    # One video's audio is decoded while another's is transcribed.
    max_concurrent_transcriptions: int = 2
    max_concurrent_previews: int = 2
    replicas_on_host: int = 1  # They divide the host's memory, and any CPU quota.


@dataclass(frozen=True)
class ServerConfig:
    """The options of `telecine serve`, whose help describes them."""

    model: str
    cache_dir: Path
    speech_model: str = "openai/whisper-large-v3-turbo"
    engine: str = "auto"
    sampler: str = "auto"
    decoder: str = "auto"
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    lora: str | None = None
    vllm_options: dict[str, Any] = field(default_factory=dict)
    video_options: dict[str, Any] = field(default_factory=dict)
    image_options: dict[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    listen: str = "127.0.0.1:50051"
    metrics: str = "127.0.0.1:9400"
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    drain_seconds: float = 10
    decode_timeout: float = 60
    engine_timeout: float = 90
    log_level: str = "info"
    media_roots: list[Path] = field(default_factory=list)
    device_cache_bytes: int = 1 * GB
    host_cache_bytes: int = min(4 * GB, usable_memory() // 4)
    disk_cache_bytes: int = 20 * GB
    upload_bytes: int = 20 * GB
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
