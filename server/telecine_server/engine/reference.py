"""The reference engine: plain transformers, one request at a time, with no shared prefill."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForImageTextToText, DynamicCache

from telecine_kernels.cuts_reference import apply_cuts
from telecine_server.engine.base import Engine, EngineRequest, Step
from telecine_server.models.family import Family


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, family: Family) -> None:
        self._device = family.device
        self._model = AutoModelForImageTextToText.from_pretrained(
            family.checkpoint.folder, dtype=family.precision.language, trust_remote_code=False
        ).to(family.device)
        ends = self._model.generation_config.eos_token_id
        self._end_ids = {family.processor.tokenizer.eos_token_id}
        self._end_ids.update(ends if isinstance(ends, list) else [ends])
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "engine")

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        # Steps queue without bound, so that a slow reader does not hold the engine.
        steps = asyncio.Queue[Step | None]()

        async def produce() -> None:
            loop, remaining = asyncio.get_running_loop(), self._steps(request)
            try:
                async with self._turn:
                    while step := await loop.run_in_executor(self._thread, next, remaining, None):
                        steps.put_nowait(step)
            finally:
                steps.put_nowait(None)

        producer = asyncio.create_task(produce())
        try:
            while step := await steps.get():
                yield step
            await producer
        finally:
            producer.cancel()

    @torch.inference_mode()
    def _steps(self, request: EngineRequest) -> Iterator[Step]:
        embed = self._model.get_input_embeddings()
        inputs = embed(torch.tensor([request.token_ids], device=self._device))
        for visual in request.visuals:
            inputs[0, visual.positions] = visual.embeddings.to(inputs)
        cache = DynamicCache(config=self._model.config)
        random, seed = torch.Generator(), request.sampling.seed
        random.manual_seed(random.seed() if seed is None else seed)
        scored, answer = sorted(request.scored_tokens), list[int]()
        for _ in range(request.max_tokens):
            output = self._model(
                inputs_embeds=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1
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
            inputs = embed(torch.tensor([[token]], device=self._device))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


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
    scores = apply_cuts(scores, sampling.top_k or len(scores), sampling.top_p, sampling.min_p)
    return int(torch.multinomial(scores.exp(), 1, generator=random))
