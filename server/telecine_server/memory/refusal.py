"""Says why a model does not fit a card, and what would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from telecine_server.memory.card import GIB, SOLD_SIZES, Card, gib
from telecine_server.memory.plan import MemoryPlan, plan_memory

_FEWEST_TOKENS = 512


def refusal(plan: MemoryPlan) -> str:
    card = plan.card
    needed = card.free - plan.kv_cache + plan.needs.kv_cache(plan.required_context, plan.batch)
    message = (
        f"it needs {gib(needed)} of GPU memory for {gib(plan.weights)} of weights and a context of "
        f"{plan.required_context} tokens, and {gib(card.free)} of {gib(card.total)} is free"
    )
    advice = " or ".join(_remedies(plan))
    return f"{message}. It would fit with {advice}" if advice else message


def _remedies(plan: MemoryPlan) -> Iterator[str]:
    def fits(card: Card = plan.card, decoder: str = plan.options.decoder, **vllm: Any) -> bool:
        given = {**plan.options.vllm_options, **vllm}
        options = replace(plan.options, decoder=decoder, vllm_options=given)
        return plan_memory(card, plan.model, options).fits

    total = plan.card.total
    unshared = Card(total, total - plan.card.context)
    if unshared.free > plan.card.free + GIB // 2 and fits(unshared):
        yield "no other process on the GPU"
    if plan.max_model_len >= _FEWEST_TOKENS:
        yield f"--max-model-len {plan.max_model_len}"
    if fits(decoder="auto"):
        yield "--decoder auto"
    if fits(kv_cache_dtype="fp8"):
        yield "--kv-cache-dtype fp8"
    if fits(quantization="fp8"):
        yield "--quantization fp8"
    for gpus in 2, 4, 8:
        if fits(tensor_parallel_size=gpus):
            yield f"--tensor-parallel {gpus}"
            break
    for gb in SOLD_SIZES:
        card = Card.sold_as(gb)
        if card.total > total and fits(card):
            yield f"a card of {gb} GB"
            break
