"""What a model needs of a GPU's memory, estimated from its config alone."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from telecine_server.memory.card import GIB
from telecine_server.memory.weights import Weights, count_weights

_MIB = 2**20
_WORKSPACES = 384 * _MIB  # cuBLAS's, the kernels' code, and the first CUDA graphs.
_GRAPHS_PER_SEQUENCE = 2 * _MIB
_BYTES_PER_LOGIT = 14  # The head's output, and three float32 copies in vLLM's sampler.
# A tower's activations peak at about this many 16-bit values for each patch and hidden unit.
_TOWER_COPIES, _FUSED_TOWER_COPIES = 23, 13
_TOWER_INPUT = 3 * 3 * 2  # For each pixel: three copies of three 16-bit channels.
_GENERAL_TOWER = 2 * GIB  # vLLM's own tower's activations, and its encoder cache.
_LONGEST_CONTEXT = 2**24


class Batch(NamedTuple):
    """The limits on one of vLLM's steps, named as its options are."""

    max_num_batched_tokens: int
    max_num_seqs: int


@dataclass(frozen=True)
class Footprint:
    """A model's memory needs, in bytes on each GPU.

    The defaults are those of a dense model of 8 billion parameters.
    """

    weights: Weights
    runs_tower: bool = False  # Whether the server runs the tower, and not vLLM.
    context: int = _LONGEST_CONTEXT
    kv_heads: int = 8
    kv_per_token: int = 144 * 1024  # Over the layers with full attention.
    window_per_token: int = 0  # Over those with a sliding window.
    window: int = 0
    state_per_sequence: int = 0  # Over those with linear attention.
    activations_per_token: int = 200 * 1024
    activations_per_sequence: int = 4 * _MIB
    workspaces: int = _WORKSPACES
    tower_per_pixel: float = 0

    def activations(self, batch: Batch) -> int:
        """All that vLLM holds besides weights and KV cache."""
        own_tower = self.weights.vision and not self.runs_tower
        return (
            self.workspaces
            + (_GENERAL_TOWER if own_tower else 0)
            + batch.max_num_batched_tokens * self.activations_per_token
            + batch.max_num_seqs * self.activations_per_sequence
        )

    def kv_cache(self, tokens: int, batch: Batch) -> int:
        """The KV cache of one sequence.

        A linear state counts three times: vLLM keeps two copies of it, and rounds up to blocks.
        """
        windowed = min(tokens, self.window + batch.max_num_batched_tokens)
        return (
            tokens * self.kv_per_token
            + windowed * self.window_per_token
            + 3 * self.state_per_sequence
        )

    def tokens_in(self, kv_cache: int, batch: Batch) -> int:
        """The longest sequence that a KV cache of this size holds."""
        lengths = range(1, _LONGEST_CONTEXT + 1)
        return bisect_right(lengths, kv_cache, key=lambda tokens: self.kv_cache(tokens, batch))

    def served_with(self, dtype: str, vllm_options: Mapping[str, Any]) -> "Footprint":
        """The needs after the dtype, quantisation and parallelism are applied."""
        option = vllm_options.get
        width = 2 if dtype == "float32" else 1
        tensor, pipeline = option("tensor_parallel_size", 1), option("pipeline_parallel_size", 1)
        language: float = self.weights.language * width
        if method := option("quantization"):
            kept = 0.28 if method == "bitsandbytes" or "4" in str(method) else 0.5
            language -= self.weights.quantisable * (width - kept)
        language = max(language / tensor / pipeline - option("cpu_offload_gb", 0) * GIB, 0)
        is_kv_quantised = option("kv_cache_dtype", "auto") not in ("auto", "bfloat16", "float16")
        kv = (0.5 if is_kv_quantised else width) / min(tensor, self.kv_heads) / pipeline
        return replace(
            self,
            weights=Weights(self.weights.vision * width, int(language), 0),
            kv_per_token=int(self.kv_per_token * kv),
            window_per_token=int(self.window_per_token * kv),
            state_per_sequence=self.state_per_sequence // tensor // pipeline,
            activations_per_token=self.activations_per_token * width,
            # NCCL's buffers.
            workspaces=self.workspaces + (GIB // 2 if tensor * pipeline > 1 else 0),
            tower_per_pixel=self.tower_per_pixel * width,
        )


def footprint_of(config: Any, runs_tower: bool, trust_remote_code: bool = False) -> Footprint:
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)

    def setting(name: str) -> int:
        return int(getattr(text, name, None) or 0)

    heads, hidden = text.num_attention_heads, text.hidden_size
    head_size = setting("head_dim") or hidden // heads
    kv_heads = setting("num_key_value_heads") or heads
    kv_per_layer = 2 * 2 * kv_heads * head_size
    if latent := setting("kv_lora_rank"):  # Latent attention keeps one vector for all heads.
        kv_heads, kv_per_layer = 1, 2 * (latent + setting("qk_rope_head_dim"))
    layers = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    linear = sum(kind in ("linear_attention", "mamba", "conv") for kind in layers)
    sliding = layers.count("sliding_attention")

    key_width = setting("linear_num_key_heads") * setting("linear_key_head_dim")
    value_width = setting("linear_num_value_heads") * setting("linear_value_head_dim")
    convolved = 2 * key_width + value_width
    state = 4 * value_width * setting("linear_key_head_dim")  # In float32.
    state += 2 * convolved * (setting("linear_conv_kernel_dim") - 1)

    experts = setting("moe_intermediate_size") * setting("num_experts_per_tok")
    mlp = 3 * max(setting("intermediate_size"), experts) + hidden * setting("num_experts_per_tok")
    # Each deepstack level is held as it arrives, as it is placed, and in the model's buffer.
    deepstack = 3 * len(getattr(vision, "deepstack_visual_indexes", None) or ())
    context = setting("max_position_embeddings")
    return Footprint(
        weights=count_weights(config, trust_remote_code),
        runs_tower=runs_tower,
        context=context or _LONGEST_CONTEXT,
        kv_heads=kv_heads,
        kv_per_token=kv_per_layer * (len(layers) - linear - sliding),
        window_per_token=kv_per_layer * sliding,
        window=setting("sliding_window"),
        state_per_sequence=state * linear,
        activations_per_token=2 * (max(mlp, 8 * convolved) + (7 + deepstack) * hidden),
        activations_per_sequence=_BYTES_PER_LOGIT * text.vocab_size + _GRAPHS_PER_SEQUENCE,
        workspaces=_WORKSPACES + 2 * context * head_size,  # With the table of rotary angles.
        tower_per_pixel=_tower_per_pixel(vision) if runs_tower else 0,
    )


def _tower_per_pixel(vision: Any) -> float:
    side = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    pixels_per_patch = side**2 * getattr(vision, "temporal_patch_size", 1)
    copies = _FUSED_TOWER_COPIES if vision.model_type.startswith("qwen") else _TOWER_COPIES
    return float(2 * copies * vision.hidden_size / pixels_per_patch + _TOWER_INPUT)
