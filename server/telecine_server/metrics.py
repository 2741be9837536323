"""Prometheus metrics. vLLM adds its own to the same registry."""

from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from telecine_media.observer import DecodeObserver

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

REQUESTS = Counter(
    "telecine_requests_total",
    "Finished calls, counting each query of an Evaluate stream as one.",
    ["method", "status"],
)
IN_FLIGHT = Gauge("telecine_requests_in_flight", "Queries accepted and not yet finished.")
QUEUED = Gauge("telecine_requests_queued", "Queries in flight that have not reached the engine.")
LATENCY = Histogram(
    "telecine_request_seconds", "From a query's arrival to its answer.", buckets=_SECONDS
)
FIRST_TOKEN = Histogram(
    "telecine_time_to_first_token_seconds",
    "From a query's arrival to its first token.",
    buckets=_SECONDS,
)
STAGE_SECONDS = Counter("telecine_stage_seconds_total", "Time spent in each stage.", ["stage"])

DECODES = Counter("telecine_decodes_total", "Videos and images decoded.", ["decoder"])
ENCODES = Counter("telecine_encodes_total", "Videos and images put through the vision tower.")
FRAMES_DECODED = Counter(
    "telecine_frames_decoded_total", "Frames decoded, wanted or not.", ["decoder"]
)
FRAMES_USED = Counter("telecine_frames_used_total", "Decoded frames that were wanted.", ["decoder"])
DECODER_FALLBACKS = Counter(
    "telecine_decoder_fallbacks_total", "Videos that the CPU took over from a decoder.", ["decoder"]
)
DECODER_RESTARTS = Counter(
    "telecine_decoder_restarts_total", "Times a GPU decoder's process was replaced.", ["decoder"]
)
TRANSCRIPTS = Counter("telecine_transcripts_total", "Transcripts: made, or from disk.", ["source"])

CACHE_HITS = Counter("telecine_cache_hits_total", "Visual-token cache hits.", ["tier"])
CACHE_MISSES = Counter("telecine_cache_misses_total", "Visual-token cache misses.")
CACHE_BYTES = Gauge("telecine_cache_bytes", "Bytes of visual tokens held.", ["tier"])
CACHE_EVICTIONS = Counter("telecine_cache_evictions_total", "Entries dropped for room.", ["tier"])

TOKENS = Counter(
    "telecine_tokens_total", "Tokens by kind: prompt, cached_prompt or generated.", ["kind"]
)
SAMPLED_TOKENS = Counter(
    "telecine_sampled_tokens_total", "Generated tokens, by what picked them.", ["sampler"]
)
UPLOADED_BYTES = Counter("telecine_uploaded_bytes_total", "Bytes of completed uploads.")
GPU_MEMORY = Gauge(
    "telecine_gpu_memory_bytes", "Memory of the whole GPU, used or total. 0 without one.", ["kind"]
)
REPLICAS_READY = Gauge("telecine_replicas_ready", "Replicas that this address lists as ready.")
REPLICA_RESTARTS = Counter("telecine_replica_restarts_total", "Replicas that died.")


class DecodeMetrics(DecodeObserver):
    """Counts a media reader's events in the metrics above."""

    def on_ready(self, decoders: Sequence[str]) -> None:
        for decoder in decoders:  # A labelled counter is served only once its label exists.
            DECODER_FALLBACKS.labels(decoder)
            DECODER_RESTARTS.labels(decoder)

    def on_media_decoded(self, decoder: str) -> None:
        DECODES.labels(decoder).inc()

    def on_frames_decoded(self, decoder: str, decoded: int, used: int) -> None:
        FRAMES_DECODED.labels(decoder).inc(decoded)
        FRAMES_USED.labels(decoder).inc(used)

    def on_fallback(self, decoder: str) -> None:
        DECODER_FALLBACKS.labels(decoder).inc()

    def on_restart(self, decoder: str) -> None:
        DECODER_RESTARTS.labels(decoder).inc()
