"""Answers choice requests with the Triton kernel, in place of vLLM's full LM head."""

import logging
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from telecine_kernels.choice_head import MAX_TOKENS, choice_head, choice_head_reference
from telecine_server.engine.vllm.marks import UNRANKED

log = logging.getLogger(__name__)


def install_sampler(runner: Any) -> None:
    """Wrap `runner.sample`, unless the kernel cannot serve this model or fails its check."""
    model = runner.get_model()
    try:
        head = _plain_head(model)
        _check_kernel(head)
    except Exception as error:
        log.warning("telecine's choice kernel is left out, and vLLM's sampler used: %s", error)
        return
    runner.sample = ChoiceSampler(runner, head).sample


def _plain_head(model: Any) -> torch.Tensor:
    head, logits = model.lm_head, model.logits_processor
    if not isinstance(head.quant_method, UnquantizedEmbeddingMethod) or head.tp_size > 1:
        raise ValueError("the LM head is quantised or sharded")
    if head.bias is not None or logits.soft_cap is not None or logits.scale != 1:
        raise ValueError("the LM head has a bias, a soft cap or a scale")
    weight: torch.Tensor = head.weight.data
    return weight


def _check_kernel(head: torch.Tensor) -> None:
    """This also compiles the kernel, before any request needs it."""
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, head.shape[1], generator=random).to(head)
    allowed = torch.randint(len(head), (2, MAX_TOKENS), generator=random)
    slots, counts = torch.tensor([1, 0]), torch.tensor([8, MAX_TOKENS])
    tables = [table.to(head.device, torch.int32) for table in (slots, allowed, counts)]
    ours, theirs = choice_head(hidden, head, *tables), choice_head_reference(hidden, head, *tables)
    # Summing in another order can move a logit to the next value that the dtype holds.
    step = 2 * torch.finfo(head.dtype).eps * float((hidden @ head[tables[1][0]].T).abs().max())
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, rtol=0, atol=2 * step + 1e-3)


class ChoiceSampler:
    def __init__(self, runner: Any, head: torch.Tensor) -> None:
        self._runner, self._head = runner, head
        self._vllm_sample, self._vllm_add_request = runner.sample, runner.sampler.add_request
        self._is_choice = np.zeros(runner.max_num_reqs, bool)  # By request slot.
        runner.sampler.add_request = self._add_request

    def _add_request(self, slot: int, params: Any) -> None:
        self._vllm_add_request(slot, params)
        self._is_choice[slot] = (
            params.temperature == 0
            and params.allowed_token_ids is not None
            and params.allowed_token_ids == params.logprob_token_ids
        )

    def sample(self, hidden: torch.Tensor, batch: Any, grammar: Any) -> tuple[Any, Any, Any]:
        # Once any row needs the whole head, the choice rows cost it nothing more.
        if grammar is not None or not self._is_choice[batch.idx_mapping_np].all():
            result: tuple[Any, Any, Any] = self._vllm_sample(hidden, batch, grammar)
            return result
        wanted = self._runner.sampler.logprob_token_ids_state
        scores = choice_head(
            hidden[batch.logits_indices],
            self._head,
            batch.idx_mapping.int(),
            wanted.token_ids.gpu,
            wanted.num_token_ids.gpu,
        )
        width = 1 + wanted.max_num_token_ids(batch.idx_mapping_np)
        token_ids, logprobs = (table[:, :width].contiguous() for table in scores)
        # A row that is part-way through its prefill gives no token.
        sampled, rejected = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._runner.req_states.prefill_len.gpu,
        )
        ranks = token_ids.new_full((batch.num_reqs,), UNRANKED)
        output = SamplerOutput(
            sampled_token_ids=token_ids[:, :1].contiguous(),
            logprobs_tensors=LogprobsTensors(token_ids, logprobs, ranks),
            num_nans=None,
            num_sampled=sampled,
            num_rejected=rejected,
        )
        return output, sampled, rejected
