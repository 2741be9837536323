"""Reads a Prometheus page strictly, so that a misspelt metric cannot pass for a zero."""

from prometheus_client.parser import text_string_to_metric_families

_TIERS = {"tier": {"device", "host", "disk"}}
_DECODERS = {"decoder": {"pyav", "nvdec", "dali", "decord"}}
_STAGES = "plan wait cache decode pixels encode prefill generate transcribe"
_STATUSES = """OK CANCELLED DEADLINE_EXCEEDED INTERNAL INVALID_ARGUMENT NOT_FOUND PERMISSION_DENIED
    RESOURCE_EXHAUSTED UNAUTHENTICATED UNAVAILABLE"""

# A counter shows a label's value only once it has counted under it. These may be absent and read 0.
LAZY_LABELS = {
    "telecine_requests_total": {
        "method": {"Evaluate", "Generate", "UploadMedia"},
        "status": set(_STATUSES.split()),
    },
    "telecine_stage_seconds_total": {"stage": set(_STAGES.split())},
    "telecine_decodes_total": _DECODERS,
    "telecine_frames_decoded_total": _DECODERS,
    "telecine_frames_used_total": _DECODERS,
    "telecine_decoder_fallbacks_total": _DECODERS,
    "telecine_decoder_restarts_total": _DECODERS,
    "telecine_transcripts_total": {"source": {"made", "disk"}},
    "telecine_cache_hits_total": _TIERS,
    "telecine_cache_evictions_total": _TIERS,
    "telecine_tokens_total": {"kind": {"prompt", "cached_prompt", "generated"}},
    "telecine_sampled_tokens_total": {"sampler": {"triton", "vllm", "transformers"}},
}


class UnknownMetric(Exception):
    """A test asked for a metric, a label or a label's value that the server does not have."""


class MetricsPage:
    """The samples on a metrics page at one moment."""

    def __init__(self, text):
        families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in families for sample in family.samples]
        self._names = {sample.name for sample in self.samples}
        # A labelled counter that has counted nothing is declared, and has no sample.
        self._names |= {f"{family.name}_total" for family in families if family.type == "counter"}

    def total(self, name, **labels):
        """The sum of the metric's samples that have these labels."""
        self._check(name, labels)
        return self._sum(name, labels)

    def growth_since(self, earlier, name, **labels):
        return self.total(name, **labels) - earlier._sum(name, labels)

    def _sum(self, name, labels):
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def _check(self, name, labels):
        if name not in self._names:
            raise UnknownMetric(f"the server has no metric {name}")
        for label, value in labels.items():
            served = {s.labels[label] for s in self.samples if s.name == name and label in s.labels}
            known = served | LAZY_LABELS.get(name, {}).get(label, set())
            if not known:
                raise UnknownMetric(f"{name} has no label {label}")
            if value not in known:
                raise UnknownMetric(f"{name} has no {label} {value!r}, only {sorted(known)}")
