"""Sends each row of a step to telecine's kernels, or to vLLM's sampler if they do not cover it.

A request's own parameters decide which, so the rest of the batch never changes how it is sampled.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from telecine_kernels.choice_head import MAX_TOKENS, choice_head
from telecine_kernels.sampling import ROW_BLOCKS, SamplingTensors, sample_head, sample_logits
from telecine_server.engine.vllm.internals import ModelRunner, lm_head_weight, warn_kernels_left_out
from telecine_server.engine.vllm.lm_head import verify_lm_head
from telecine_server.engine.vllm.worker_protocol import UNRANKED


class SamplerKind(IntEnum):
    """Which code samples a request."""

    CHOICE = 0  # The choice kernel.
    FUSED = 1  # The sampling kernels.
    VLLM = 2


class Rows(NamedTuple):
    """The indices of some of a step's rows, on the host and on the device."""

    host: NDArray[np.intp]
    device: torch.Tensor | slice


class SamplerResult(NamedTuple):
    """Each row's sampled token in column 0, and then any others whose scores were asked for."""

    token_ids: torch.Tensor
    logprobs: torch.Tensor
    ranks: torch.Tensor


def install_sampler(vllm_runner: Any) -> None:
    """Puts the kernels into vLLM's model runner, or warns why not and leaves it as it is."""
    try:
        runner = ModelRunner(vllm_runner, table_width=MAX_TOKENS)
        unsupported = runner.unsupported_feature()
        if unsupported:
            raise ValueError(unsupported)
        head = lm_head_weight(runner.model)[: runner.vocab_size]
        verify_lm_head(head, runner.model.compute_logits)
    except Exception as error:
        warn_kernels_left_out(error)
        return
    sampler = KernelSampler(runner, head)
    runner.patch(sampler.sample, sampler.add_request)


def _sampler_kind(params: Any) -> SamplerKind:
    if params.allowed_token_ids:
        is_choice = (
            params.allowed_token_ids == params.logprob_token_ids
            and len(params.allowed_token_ids) <= MAX_TOKENS
            and not params.temperature
        )
        return SamplerKind.CHOICE if is_choice else SamplerKind.VLLM
    needs_vllm = (
        params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
        or params.bad_words
        or params.min_tokens
        or params.logprobs
        or params.logprob_token_ids
    )
    return SamplerKind.VLLM if needs_vllm else SamplerKind.FUSED


class KernelSampler:
    """Replaces the model runner's `sample`: the LM head and the sampler of one step."""

    def __init__(self, runner: ModelRunner, head: torch.Tensor) -> None:
        self._runner = runner
        self._head = head
        # These are indexed by slot. vLLM's own tables are in host memory, which is too slow for
        # every tile of the kernel to read.
        self._kinds = np.zeros(runner.slots, np.int8)
        self._settings = head.new_zeros(runner.slots, 4, dtype=torch.float32)
        self._seeds = head.new_zeros(runner.slots, dtype=torch.int64)

    def add_request(self, slot: int, params: Any) -> None:
        self._kinds[slot] = _sampler_kind(params)
        if self._kinds[slot] == SamplerKind.FUSED:
            top_k = params.top_k if params.top_k > 0 else torch.inf
            settings = torch.tensor([params.temperature, top_k, params.top_p, params.min_p])
            self._settings[slot].copy_(settings, non_blocking=True)
            self._seeds[slot].fill_(self._runner.seed(slot))

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any) -> Any:
        kinds = self._kinds[input_batch.idx_mapping_np]
        if grammar_output is not None or (kinds == SamplerKind.VLLM).all():
            return self._runner.vllm_sample(hidden_states, input_batch, grammar_output)
        rows_by_kind = {SamplerKind(kind): self._rows(kinds == kind) for kind in np.unique(kinds)}
        hidden = hidden_states[input_batch.logits_indices]
        logits = None
        if SamplerKind.VLLM in rows_by_kind:
            logits = self._runner.model.compute_logits(hidden)
        parts = []
        for kind, rows in rows_by_kind.items():
            if kind == SamplerKind.CHOICE:
                result = self._score_choices(hidden, input_batch, rows)
            elif kind == SamplerKind.FUSED:
                result = self._sample_fused(hidden, logits, input_batch, rows)
            else:
                assert logits is not None
                result = SamplerResult(*self._runner.sample_rows(logits, input_batch, *rows))
            parts.append((rows, result))
        return self._runner.output(input_batch, *_merge(parts, input_batch.num_reqs))

    def _rows(self, mask: NDArray[np.bool_]) -> Rows:
        host = np.flatnonzero(mask)
        if mask.all():
            return Rows(host, slice(None))
        return Rows(host, torch.from_numpy(host).to(self._head.device, non_blocking=True))

    def _score_choices(self, hidden: torch.Tensor, batch: Any, rows: Rows) -> SamplerResult:
        slots = batch.idx_mapping[rows.device].int()
        allowed, counts = self._runner.logprob_token_ids()
        scores = choice_head(hidden[rows.device], self._head, slots, allowed, counts)
        width = 1 + self._runner.max_logprob_token_ids(batch.idx_mapping_np[rows.host])
        return _unranked(
            scores.token_ids[:, :width].contiguous(), scores.logprobs[:, :width].contiguous()
        )

    def _sample_fused(
        self, hidden: torch.Tensor, logits: torch.Tensor | None, batch: Any, rows: Rows
    ) -> SamplerResult:
        """`logits` are the whole step's, if vLLM's sampler needed them anyway."""
        hidden = hidden[rows.device]
        slots = batch.idx_mapping[rows.device].int()
        positions = batch.positions[batch.logits_indices[rows.device]]
        sampling = SamplingTensors(slots, positions, self._settings, self._seeds)
        # cuBLAS sums in an order that depends on the batch's size, which a seeded sample must not.
        is_seeded = self._runner.any_explicit_seed(batch.idx_mapping_np[rows.host])
        if is_seeded or (logits is None and len(hidden) <= ROW_BLOCKS[-1]):
            sampled = sample_head(hidden, self._head, sampling)
        elif logits is None:
            sampled = sample_logits(hidden @ self._head.T, sampling)
        else:
            sampled = sample_logits(logits[rows.device], sampling)
        return _unranked(sampled.tokens[:, None], sampled.logprobs[:, None])


def _unranked(token_ids: torch.Tensor, logprobs: torch.Tensor) -> SamplerResult:
    return SamplerResult(token_ids, logprobs, token_ids.new_full((len(token_ids),), UNRANKED))


def _merge(parts: list[tuple[Rows, SamplerResult]], row_count: int) -> SamplerResult:
    """Puts the parts' rows back in the step's order, and pads the narrower ones with -inf."""
    first = parts[0][1]
    if len(parts) == 1:
        return first
    width = max(result.token_ids.shape[1] for _, result in parts)
    merged = SamplerResult(
        first.token_ids.new_zeros(row_count, width),
        first.logprobs.new_full((row_count, width), -torch.inf),
        first.ranks.new_empty(row_count),
    )
    for rows, result in parts:
        columns = slice(result.token_ids.shape[1])
        merged.token_ids[rows.device, columns] = result.token_ids
        merged.logprobs[rows.device, columns] = result.logprobs
        merged.ranks[rows.device] = result.ranks
    return merged
