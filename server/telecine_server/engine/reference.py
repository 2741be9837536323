"""The reference engine: plain transformers, one request at a time, with no shared prefill."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

from telecine_kernels.top_k_top_p_reference import apply_top_k_top_p
from telecine_server.engine.base import Engine, EngineRequest, MultiModalItem, Step
from telecine_server.engine.heartbeat import Heartbeat
from telecine_server.models.adapter import ModelAdapter


class TransformersEngine(Engine):
    """Runs the model's own forward pass, as the reference for vLLM's answers."""

    name = "transformers"

    def __init__(self, model: ModelAdapter, max_model_len: int) -> None:
        config = model.config
        self._tower, self._device = model.tower, config.device
        self.max_model_len = max_model_len
        self.dtype, self.modalities = config.precision.language, model.modalities
        loader = AutoModelForImageTextToText if model.modalities else AutoModelForCausalLM
        self._model = loader.from_pretrained(
            config.checkpoint.folder,
            dtype=self.dtype,
            use_safetensors=True,
            trust_remote_code=config.options.trust_remote_code,
        ).to(self._device)
        eos = self._model.generation_config.eos_token_id
        self._eos_ids = {model.template.tokenizer.eos_token_id}
        self._eos_ids.update(eos if isinstance(eos, list) else [eos])
        self._thread = ThreadPoolExecutor(1, "engine")
        self._heartbeat = Heartbeat.create()
        self._heartbeat.beat_after_layers(self._model)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        loop, remaining = asyncio.get_running_loop(), self._steps(request)
        while step := await loop.run_in_executor(self._thread, next, remaining, None):
            yield step

    @torch.inference_mode()
    def _steps(self, request: EngineRequest) -> Iterator[Step]:
        embed = self._model.get_input_embeddings()
        token_ids = torch.tensor([request.token_ids], device=self._device)
        inputs = embed(token_ids)
        deepstack = _place_embeddings(inputs, request.mm_items)
        positions = None
        if self._tower:
            media = [(item.layout, _positions(item)) for item in request.mm_items]
            positions = self._tower.position_ids(len(request.token_ids), media)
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
                token = _sample(logits, request, answer, random)
            answer.append(token)
            reported = [token, *scored, *logits.topk(request.logprobs or 0).indices.tolist()]
            scores = dict(zip(reported, logits.log_softmax(-1)[reported].tolist(), strict=True))
            yield Step(token, self.name, logprobs=scores, stopped=token in self._eos_ids)
            if token in self._eos_ids:
                return
            token_ids = torch.tensor([[token]], device=self._device)
            inputs, deepstack = embed(token_ids), {}
            positions = None if positions is None else positions[:, -1:] + 1

    @property
    def progress(self) -> int:
        return self._heartbeat.count

    async def ping(self) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _positions(item: MultiModalItem) -> NDArray[np.intp]:
    assert item.positions is not None, "this engine does not serve the general route"
    return item.positions


def _place_embeddings(inputs: torch.Tensor, items: Sequence[MultiModalItem]) -> dict[str, Any]:
    """Writes the embeddings into `inputs`, and returns the decoder's deepstack arguments."""
    hidden_size = inputs.shape[-1]
    has_deepstack = torch.zeros(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
    deepstack = []
    for item in items:
        data = item.data.to(inputs)
        inputs[0, _positions(item)] = data[:, :hidden_size]
        if data.shape[1] > hidden_size:
            has_deepstack[0, _positions(item)] = True
            deepstack.append(data[:, hidden_size:])
    if not deepstack:
        return {}
    levels = torch.cat(deepstack).split(hidden_size, dim=1)
    return {"visual_pos_masks": has_deepstack, "deepstack_visual_embeds": list(levels)}


def _with_arguments(more: dict[str, Any], module: Any, positional: Any, named: Any) -> Any:
    return positional, named | more


def _sample(
    logits: torch.Tensor, request: EngineRequest, answer: list[int], random: torch.Generator
) -> int:
    sampling, scores = request.sampling, logits.nan_to_num(-1e30, 1e30, -1e30)
    if sampling.repetition_penalty != 1:
        seen = list({*request.token_ids, *answer})
        # The penalty divides a positive logit and multiplies a negative one.
        scores[seen] *= sampling.repetition_penalty ** -scores[seen].sign()
    scores[answer] -= sampling.presence_penalty
    if not sampling.temperature:
        return int(scores.argmax())
    scores = (scores - scores.max()) / sampling.temperature
    scores = apply_top_k_top_p(
        scores, sampling.top_k or len(scores), sampling.top_p, sampling.min_p
    )
    return int(torch.multinomial(scores.exp(), 1, generator=random))
