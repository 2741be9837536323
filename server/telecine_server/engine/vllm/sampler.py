"""Sends each row of a step to telecine's kernels, or to vLLM's sampler if they do not cover it.

A request's own settings decide which, so the rest of the batch never changes how it is sampled.
"""

import logging
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from telecine_kernels.choice_head import choice_head
from telecine_kernels.sampling import ROW_BLOCKS, SamplingTensors, sample_head, sample_logits
from telecine_server.engine.vllm.lm_head import verify_lm_head
from telecine_server.engine.vllm.worker_protocol import UNRANKED

log = logging.getLogger(__name__)


class SamplerKind(IntEnum):
    CHOICE = 0
    DRAW = 1
    VLLM = 2


class Rows(NamedTuple):
    """Some of a step's rows."""

    host: NDArray[np.intp]
    device: torch.Tensor | slice


class SamplerResult(NamedTuple):
    """Column 0 is each row's token. Other tokens whose scores were asked for follow."""

    token_ids: torch.Tensor
    logprobs: torch.Tensor
    ranks: torch.Tensor


def install_sampler(runner: Any) -> None:
    """Wrap `runner.sample`, unless the kernels cannot serve this model or fail their check."""
    try:
        if runner.speculator is not None:
            raise ValueError("speculative decoding has a sampler of its own")
        head = verify_lm_head(runner.get_model(), runner.vocab_size)
    except Exception as error:
        log.warning("telecine's sampling kernels are left out, and vLLM's used: %s", error)
        return
    runner.sample = KernelSampler(runner, head).sample


def _way(params: Any) -> SamplerKind:
    if params.allowed_token_ids:
        is_choice = params.allowed_token_ids == params.logprob_token_ids and not params.temperature
        return SamplerKind.CHOICE if is_choice else SamplerKind.VLLM
    uncovered = (
        *(params.presence_penalty, params.frequency_penalty, params.repetition_penalty != 1),
        *(params.logit_bias, params.bad_words, params.min_tokens),
        *(params.logprobs, params.logprob_token_ids),
    )
    return SamplerKind.VLLM if any(uncovered) else SamplerKind.DRAW


class KernelSampler:
    def __init__(self, runner: Any, head: torch.Tensor) -> None:
        self._runner, self._head, self._vllm = runner, head, runner.sampler
        self._vllm_sample, self._vllm_add_request = runner.sample, runner.sampler.add_request
        runner.sampler.add_request = self._add_request
        # By request slot. vLLM's own tables are in host memory, too far for every tile to read.
        self._ways = np.zeros(runner.max_num_reqs, np.int8)
        self._settings = head.new_zeros(runner.max_num_reqs, 4, dtype=torch.float32)
        self._seeds = head.new_zeros(runner.max_num_reqs, dtype=torch.int64)

    def _add_request(self, slot: int, params: Any) -> None:
        self._vllm_add_request(slot, params)
        self._ways[slot] = _way(params)
        if self._ways[slot] == SamplerKind.DRAW:
            top_k = params.top_k if params.top_k > 0 else torch.inf
            settings = torch.tensor([params.temperature, top_k, params.top_p, params.min_p])
            self._settings[slot].copy_(settings, non_blocking=True)
            self._seeds[slot].fill_(int(self._vllm.sampling_states.seeds.np[slot]))

    def sample(self, hidden: torch.Tensor, batch: Any, grammar: Any) -> tuple[Any, Any, Any]:
        ways = self._ways[batch.idx_mapping_np]
        if grammar is not None or (ways == SamplerKind.VLLM).all():
            result: tuple[Any, Any, Any] = self._vllm_sample(hidden, batch, grammar)
            return result
        rows = {SamplerKind(way): self._rows(ways == way) for way in np.unique(ways)}
        hidden = hidden[batch.logits_indices]
        picks = {}
        if SamplerKind.CHOICE in rows:
            picks[SamplerKind.CHOICE] = self._choose(hidden, batch, rows[SamplerKind.CHOICE])
        logits = self._runner.model.compute_logits(hidden) if SamplerKind.VLLM in rows else None
        if SamplerKind.DRAW in rows:
            picks[SamplerKind.DRAW] = self._draw(hidden, logits, batch, rows[SamplerKind.DRAW])
        if logits is not None:
            picks[SamplerKind.VLLM] = self._ask_vllm(logits, batch, rows[SamplerKind.VLLM])
        joined = _join([(rows[way], picks[way]) for way in rows], batch.num_reqs)
        # A row that is part-way through its prefill gives no token.
        sampled, rejected = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._runner.req_states.prefill_len.gpu,
        )
        output = SamplerOutput(
            sampled_token_ids=joined.token_ids[:, :1].contiguous(),
            logprobs_tensors=LogprobsTensors(*joined),
            num_nans=None,
            num_sampled=sampled,
            num_rejected=rejected,
        )
        return output, sampled, rejected

    def _rows(self, wanted: NDArray[np.bool_]) -> Rows:
        host = np.flatnonzero(wanted)
        if wanted.all():
            return Rows(host, slice(None))
        return Rows(host, torch.from_numpy(host).to(self._head.device, non_blocking=True))

    def _choose(self, hidden: torch.Tensor, batch: Any, rows: Rows) -> SamplerResult:
        wanted = self._vllm.logprob_token_ids_state
        scores = choice_head(
            hidden[rows.device],
            self._head,
            batch.idx_mapping[rows.device].int(),
            wanted.token_ids.gpu,
            wanted.num_token_ids.gpu,
        )
        width = 1 + wanted.max_num_token_ids(batch.idx_mapping_np[rows.host])
        return _unranked(*(table[:, :width].contiguous() for table in scores))

    def _draw(
        self, hidden: torch.Tensor, logits: torch.Tensor | None, batch: Any, rows: Rows
    ) -> SamplerResult:
        hidden, slots = hidden[rows.device], batch.idx_mapping[rows.device].int()
        positions = batch.positions[batch.logits_indices[rows.device]]
        draws = SamplingTensors(slots, positions, self._settings, self._seeds)
        # cuBLAS sums in an order that depends on the batch's size, which a seeded draw must not.
        is_seeded = self._vllm.sampling_states.any_explicit_seed(batch.idx_mapping_np[rows.host])
        if is_seeded or (logits is None and len(hidden) <= ROW_BLOCKS[-1]):
            tokens, logprobs = sample_head(hidden, self._head, draws)
        else:
            own = hidden @ self._head.T if logits is None else logits[rows.device]
            tokens, logprobs = sample_logits(own, draws)
        return _unranked(tokens[:, None], logprobs[:, None])

    def _ask_vllm(self, logits: torch.Tensor, batch: Any, rows: Rows) -> SamplerResult:
        by_row = "idx_mapping", "expanded_idx_mapping", "expanded_local_pos", "logits_indices"
        count = len(rows.host)
        fewer = replace(
            batch,
            **{name: getattr(batch, name)[rows.device] for name in (*by_row, "seq_lens")},
            idx_mapping_np=batch.idx_mapping_np[rows.host],
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound[rows.host],
            cu_num_logits=batch.cu_num_logits[: count + 1],
            cu_num_logits_np=batch.cu_num_logits_np[: count + 1],
            num_reqs=count,
        )
        # Every request asks for log-probabilities, whose rank tells the server what sampled it.
        return SamplerResult(*self._vllm(logits[rows.device], fewer).logprobs_tensors[:3])


def _unranked(token_ids: torch.Tensor, logprobs: torch.Tensor) -> SamplerResult:
    return SamplerResult(token_ids, logprobs, token_ids.new_full((len(token_ids),), UNRANKED))


def _join(parts: list[tuple[Rows, SamplerResult]], count: int) -> SamplerResult:
    (_, first), *others = parts
    if not others:
        return first
    width = max(picks.token_ids.shape[1] for _, picks in parts)
    joined = SamplerResult(
        first.token_ids.new_zeros(count, width),
        first.logprobs.new_full((count, width), -torch.inf),
        first.ranks.new_empty(count),
    )
    for rows, picks in parts:
        columns = slice(picks.token_ids.shape[1])
        joined.token_ids[rows.device, columns] = picks.token_ids
        joined.logprobs[rows.device, columns] = picks.logprobs
        joined.ranks[rows.device] = picks.ranks
    return joined
