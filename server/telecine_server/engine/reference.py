"""The reference engine: plain transformers, one request at a time, with no shared prefill."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

from telecine_kernels.top_k_top_p_reference import apply_top_k_top_p
from telecine_server.engine.base import Engine, EngineRequest, Step, VisualInput
from telecine_server.models.family import Family
from telecine_server.models.tower import TowerFamily
from telecine_server.scheduler import Admission


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, family: Family, max_model_len: int) -> None:
        self._family, self._device, self.max_model_len = family, family.device, max_model_len
        loader = AutoModelForImageTextToText if family.modalities else AutoModelForCausalLM
        self._model = loader.from_pretrained(
            family.checkpoint.folder,
            dtype=family.precision.language,
            use_safetensors=True,
            trust_remote_code=family.options.trust_remote_code,
        ).to(family.device)
        ends = self._model.generation_config.eos_token_id
        self._end_ids = {family.tokenizer.eos_token_id}
        self._end_ids.update(ends if isinstance(ends, list) else [ends])
        self._turns = Admission(1)
        self._thread = ThreadPoolExecutor(1, "engine")

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        loop, remaining = asyncio.get_running_loop(), self._steps(request)
        async with self._turns.turn():
            while step := await loop.run_in_executor(self._thread, next, remaining, None):
                yield step

    @torch.inference_mode()
    def _steps(self, request: EngineRequest) -> Iterator[Step]:
        embed = self._model.get_input_embeddings()
        token_ids = torch.tensor([request.token_ids], device=self._device)
        inputs = embed(token_ids)
        deepstack = _place_visuals(inputs, request.visuals)
        positions = None
        if isinstance(self._family, TowerFamily):
            places = [(visual.layout, visual.positions) for visual in request.visuals]
            positions = self._family.positions(len(request.token_ids), places)
        cache = DynamicCache(config=self._model.config)
        random, seed = torch.Generator(), request.sampling.seed
        random.manual_seed(random.seed() if seed is None else seed)
        scored, answer = sorted(request.scored_tokens), list[int]()
        for _ in range(request.max_tokens):
            # Only the decoder takes deepstack features, and the model around it would pass none.
            # Qwen4-Exp reads the ids too, so the model is given those, and a hook embeds them.
            with (
                self._model.get_decoder().register_forward_pre_hook(
                    partial(_with_arguments, deepstack), with_kwargs=True
                ),
                embed.register_forward_hook(lambda *_, inputs=inputs: inputs),
            ):
                output = self._model(
                    input_ids=token_ids,
                    position_ids=None if positions is None else positions[:, None].to(self._device),
                    past_key_values=cache,
                    use_cache=True,
                    logits_to_keep=1,
                )
            logits = output.logits[0, -1].cpu().double()
            if request.only_scored:
                token = scored[int(logits[scored].argmax())]
            else:
                token = _pick(logits, request, answer, random)
            answer.append(token)
            reported = [token, *scored, *logits.topk(request.logprobs or 0).indices.tolist()]
            scores = dict(zip(reported, logits.log_softmax(-1)[reported].tolist(), strict=True))
            yield Step(token, self.name, logprobs=scores, stopped=token in self._end_ids)
            if token in self._end_ids:
                return
            token_ids = torch.tensor([[token]], device=self._device)
            inputs, deepstack = embed(token_ids), {}
            positions = None if positions is None else positions[:, -1:] + 1

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _place_visuals(inputs: torch.Tensor, visuals: Sequence[VisualInput]) -> dict[str, Any]:
    """Returns the decoder's arguments for any deepstack features that follow the tokens' own."""
    if not visuals:
        return {}
    is_visual = torch.zeros(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
    for visual in visuals:
        is_visual[0, visual.positions] = True
    joined = torch.cat([visual.data.to(inputs) for visual in visuals])
    inputs[is_visual], *deeper = joined.split(inputs.shape[-1], dim=1)
    return {"visual_pos_masks": is_visual, "deepstack_visual_embeds": deeper} if deeper else {}


def _with_arguments(more: dict[str, Any], module: Any, positional: Any, named: Any) -> Any:
    return positional, named | more


def _pick(
    logits: torch.Tensor, request: EngineRequest, answer: list[int], random: torch.Generator
) -> int:
    sampling, scores = request.sampling, logits.nan_to_num(-1e30, 1e30, -1e30)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = [*{*request.token_ids, *answer}]
        scores[seen] *= penalty ** -scores[seen].sign()
    scores[answer] -= sampling.presence_penalty
    if not sampling.temperature:
        return int(scores.argmax())
    scores = (scores - scores.max()) / sampling.temperature
    scores = apply_top_k_top_p(
        scores, sampling.top_k or len(scores), sampling.top_p, sampling.min_p
    )
    return int(torch.multinomial(scores.exp(), 1, generator=random))
