"""Divides a GPU's memory. The weights and a useful KV cache come first, and the rest scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from telecine_media.limits import MAX_DEVICE_BUDGET, MIN_DEVICE_BUDGET, DeviceBudget
from telecine_server.config import SchedulerConfig
from telecine_server.memory.card import GIB, Card, gib
from telecine_server.memory.footprint import Batch, Footprint

SHORTEST_CONTEXT = 4096  # Below this, the server starts only if --max-model-len asks for it.
USEFUL_CONTEXT = 18432  # Holds any video at Qwen3-VL's settings, with a question and an answer.
_GOOD_CONTEXT = 32768
_AMPLE_KV_TOKENS = 262144  # For a model with a shorter context, so that many queries still fit.

_PLAIN_UTILIZATION, _PLAIN_BATCH = 0.92, Batch(2048, 256)  # The defaults of `vllm serve`.
_SHARE_OF_PLAIN = 0.85  # No increase may take the KV cache below this share of `vllm serve`'s.


@dataclass(frozen=True)
class PlanOptions:
    """The options of `telecine serve` that change the plan."""

    dtype: str = "auto"
    max_model_len: int | None = None
    device_cache_bytes: int = 0
    decoder: str = "auto"
    vllm_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class MemoryPlan:
    """Each part's share of a GPU's memory, in bytes. The defaults are the minimum to run with."""

    card: Card
    model: Footprint
    options: PlanOptions
    step_tokens: int = 2048
    step_sequences: int = 8
    tower: int = 0  # For its activations.
    decoders: DeviceBudget | None = None
    cache: int = 0
    speech: int = 0

    @cached_property
    def needs(self) -> Footprint:
        """The model's footprint under these options."""
        return self.model.served_with(self.options.dtype, self.options.vllm_options)

    @property
    def batch(self) -> Batch:
        given = self.options.vllm_options.get
        return Batch(
            given("max_num_batched_tokens") or self.step_tokens,
            given("max_num_seqs") or self.step_sequences,
        )

    @property
    def spare(self) -> int:
        """The bytes left free for fragmentation, and for the code of the server's kernels."""
        return int(GIB / 4 + self.card.total / 128)

    @property
    def server(self) -> int:
        """The most that the server's own tensors may take, besides the tower's weights."""
        frames = self.decoders.frames if self.decoders else 0
        return self.tower + frames + self.cache + self.speech

    @property
    def tower_weights(self) -> int:
        return self.needs.weights.vision if self.model.runs_tower else 0

    @property
    def tower_pixels(self) -> int | None:
        """How many pixels the tower may take at once."""
        per_pixel = self.needs.tower_per_pixel
        return int(self.tower / per_pixel) if per_pixel else None

    @property
    def left_for_vllm(self) -> int:
        worker = self.decoders.worker if self.decoders else 0
        taken = self.tower_weights + self.server + worker + self.card.context + self.spare
        return self.card.free - taken

    @property
    def vllm(self) -> int:
        utilization = self.options.vllm_options.get("gpu_memory_utilization")
        return int(utilization * self.card.total) if utilization else self.left_for_vllm

    @property
    def weights(self) -> int:
        return self.needs.weights.vision + self.needs.weights.language

    @property
    def kv_cache(self) -> int:
        """The bytes left for vLLM's KV cache. It is negative if the weights do not fit."""
        return self.vllm - (self.weights - self.tower_weights) - self.needs.activations(self.batch)

    @property
    def max_model_len(self) -> int:
        most = self.options.max_model_len or self.model.context
        return min(self.needs.tokens_in(self.kv_cache, self.batch), most)

    @property
    def required_context(self) -> int:
        return self.options.max_model_len or min(SHORTEST_CONTEXT, self.model.context)

    @property
    def fits(self) -> bool:
        return self.max_model_len >= self.required_context

    def __str__(self) -> str:
        shares = {
            "weights": self.weights,
            "KV cache": self.kv_cache,
            "vLLM's activations": self.needs.activations(self.batch),
            "the tower's": self.tower,
            "decoders": sum(self.decoders or ()),
            "token cache": self.cache,
            "speech": self.speech,
            "CUDA contexts and spare": 2 * self.card.context + self.spare,
        }
        tokens, sequences = self.batch
        return (
            f"a context of about {self.max_model_len} tokens on {gib(self.card.total)}: "
            + ", ".join(f"{name} {size / GIB:.1f}" for name, size in shares.items())
            + f"; steps of {tokens} tokens and {sequences} sequences"
        )


def plan_memory(card: Card, model: Footprint, options: PlanOptions) -> MemoryPlan:
    """Starts from the least shares, and raises each in turn if the KV cache can spare it."""
    is_on_gpu = options.decoder not in ("auto", "pyav")
    plan = MemoryPlan(
        card,
        model,
        options,
        tower=GIB // 2 if model.runs_tower else 0,
        decoders=MIN_DEVICE_BUDGET if is_on_gpu else None,
    )
    for tokens, change in _increases(plan):
        larger = replace(plan, **change)
        # Each running sequence holds a linear state. vLLM fails to start without room for them.
        states = larger.batch.max_num_seqs * plan.needs.state_per_sequence
        wanted = max(plan.needs.kv_cache(tokens, larger.batch), states)
        # Where the user has set vLLM's share, the others can grow only into what that leaves.
        has_room = larger.left_for_vllm >= min(larger.vllm, plan.left_for_vllm)
        if has_room and larger.kv_cache >= min(wanted, plan.kv_cache):
            plan = larger
    return plan


def _increases(plan: MemoryPlan) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields increases to the plan's shares, most useful first.

    Each comes with the number of tokens that the KV cache must still hold after it.
    """
    options, needs = plan.options, plan.needs
    plain = _PLAIN_UTILIZATION * plan.card.total - plan.weights - needs.activations(_PLAIN_BATCH)
    near_plain = min(
        int(_SHARE_OF_PLAIN * needs.tokens_in(int(plain), _PLAIN_BATCH)),
        max(needs.context, _AMPLE_KV_TOKENS),
    )
    useful, good = (
        max(options.max_model_len or tokens, near_plain)
        for tokens in (USEFUL_CONTEXT, _GOOD_CONTEXT)
    )
    tower = GIB if needs.runs_tower else 0
    decodes = options.decoder != "pyav" and needs.weights.vision > 0

    yield useful, {"step_sequences": 16}
    yield useful, {"tower": tower}
    yield good, {"step_sequences": 32}
    yield good, {"decoders": MIN_DEVICE_BUDGET if decodes else plan.decoders}
    yield good, {"step_tokens": 4096}
    yield good, {"step_sequences": 64}
    yield good, {"tower": 2 * tower}
    yield good, {"decoders": MAX_DEVICE_BUDGET if decodes else plan.decoders}
    yield good, {"step_tokens": 8192}
    yield good, {"step_sequences": 128}
    yield good, {"tower": 4 * tower}
    yield good, {"step_sequences": SchedulerConfig.max_running_requests}
    for part in 8, 4, 2, 1:
        yield good, {"cache": options.device_cache_bytes // part}
    # Whisper's weights and 2 GiB more: for large-v3-turbo, and for large-v3.
    yield good, {"speech": 4 * GIB}
    yield good, {"speech": 5 * GIB}
