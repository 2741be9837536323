"""The sampling kernels beside cuBLAS followed by vLLM's kernels, or by compiled PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import torch

from benchmarks.gpu_kernels import DEVICE, DTYPE, ON_GPU, Figures, milliseconds
from telecine_kernels.choice_head import MAX_TOKENS, choice_head
from telecine_kernels.sampling import SamplingTensors, sample_head, sample_logits

ROWS = (1, 8, 32, 64, 256) if ON_GPU else (2,)
HEADS = list(product((49280, 151936, 248320), (1024, 2048, 4096))) if ON_GPU else [(500, 64)]
TEMPERATURE, TOP_K, TOP_P = 0.7, 20, 0.8

Sampler = Callable[[torch.Tensor], object]


def _shapes() -> Iterator[tuple[dict[str, int], torch.Tensor, torch.Tensor]]:
    for vocabulary, size in HEADS:
        head = torch.randn(vocabulary, size, device=DEVICE, dtype=DTYPE) * (3 / size**0.5)
        for rows in ROWS:
            hidden = torch.randn(rows, size, device=DEVICE, dtype=DTYPE)
            yield {"rows": rows, "vocabulary": vocabulary, "hidden": size}, hidden, head


def _sampling_tensors(rows: int, filtered: bool) -> SamplingTensors:
    settings = [TEMPERATURE, *((TOP_K, TOP_P) if filtered else (torch.inf, 1)), 0]
    numbers = torch.arange(rows, device=DEVICE)
    return SamplingTensors(
        numbers.int(), numbers, torch.tensor([settings] * rows, device=DEVICE), numbers
    )


def _pytorch(logits: torch.Tensor, filtered: bool) -> torch.Tensor:
    scores = logits.float() / TEMPERATURE
    if not filtered:
        return (scores - torch.empty_like(scores).exponential_().log()).argmax(-1)
    scores, tokens = scores.topk(TOP_K)
    weights = scores.softmax(-1)
    weights = weights.masked_fill(weights.cumsum(-1) - weights >= TOP_P, 0)
    return tokens.gather(1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, True))


def _peers(sampling: SamplingTensors, filtered: bool) -> dict[str, Sampler]:
    """None of them also gives the log-probability, as ours does."""
    compiled = torch.compile(_pytorch, dynamic=True, disable=not ON_GPU)
    peers: dict[str, Sampler] = {"pytorch": partial(compiled, filtered=filtered)}
    if not ON_GPU:
        return peers
    temperature, top_k, top_p, _ = sampling.settings.T.contiguous()
    top_k = top_k.int()
    with suppress(ImportError):
        from vllm.v1.sample.ops import topk_topp_sampler as ops
        from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

        def vllm(logits: torch.Tensor, flashinfer: bool = False) -> torch.Tensor:
            """The steps of vLLM's own Sampler."""
            scores = logits.float()
            apply_temperature(scores, sampling.slots, temperature)
            if flashinfer:
                return ops.flashinfer_sample(scores, top_k, top_p)
            if filtered:
                scores = ops.apply_top_k_top_p(scores, top_k, top_p)
            noise = sampling.seeds, sampling.positions
            return gumbel_sample(scores, sampling.slots, temperature, *noise, False, False)

        peers["vllm"] = vllm
        if filtered and ops.flashinfer_sampler_supported():
            peers["vllm_flashinfer"] = partial(vllm, flashinfer=True)
    return peers


def _race(hidden: torch.Tensor, head: torch.Tensor, filtered: bool) -> dict[str, float]:
    def after_cublas(sampler: Sampler) -> float:
        return milliseconds(lambda: sampler(hidden @ head.T))

    sampling = _sampling_tensors(len(hidden), filtered)
    peers = {f"{name}_ms": after_cublas(peer) for name, peer in _peers(sampling, filtered).items()}
    return {
        "product_ms": after_cublas(lambda logits: None),
        "fused_ms": milliseconds(partial(sample_head, hidden, head, sampling)),
        "unfused_ms": after_cublas(partial(sample_logits, sampling=sampling)),
        **peers,
        "best_peer_ms": min(peers.values()),
    }


def fused_head() -> Figures:
    """Target: never slower than a peer up to 64 rows, at 85% of the copy bandwidth or more."""
    source = torch.empty(2**30 if ON_GPU else 2**16, dtype=torch.uint8, device=DEVICE)
    copy_rate = 2 * source.nbytes / milliseconds(partial(torch.empty_like(source).copy_, source))
    for shape, hidden, head in _shapes():
        times = _race(hidden, head, filtered=False)
        share = head.nbytes / times["fused_ms"] / copy_rate
        yield shape | times | {"share_of_copy_bandwidth": share}


def top_k_top_p() -> Figures:
    """Target: at most half of the best peer's time beyond the matrix product."""
    for shape, hidden, head in _shapes():
        times = _race(hidden, head, filtered=True)
        ours, theirs = (
            times["fused_ms" if len(hidden) <= 64 else "unfused_ms"],
            times["best_peer_ms"],
        )
        share = (ours - times["product_ms"]) / (theirs - times["product_ms"])
        yield shape | times | {"share_of_peers_time_beyond_product": share}


def choices() -> Figures:
    """Target: 10 times as fast as the full head."""
    for shape, hidden, head in _shapes():
        allowed = torch.randint(len(head), (len(hidden), MAX_TOKENS), device=DEVICE).int()
        slots = torch.arange(len(hidden), device=DEVICE).int()
        tables = slots, allowed, torch.full_like(slots, 8)
        yield shape | {
            "kernel_ms": milliseconds(partial(choice_head, hidden, head, *tables)),
            "full_head_ms": milliseconds(partial(torch.matmul, hidden, head.T)),
        }
