"""The reference engine: plain transformers, one request at a time, with no shared prefill."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForImageTextToText, DynamicCache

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
        random = torch.Generator()
        random.manual_seed(random.seed() if request.seed is None else request.seed)
        scored = sorted(request.scored_tokens)
        for _ in range(request.max_tokens):
            output = self._model(
                inputs_embeds=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1
            )
            logprobs = output.logits[0, -1].cpu().double().log_softmax(-1)
            if request.only_scored:
                token = scored[int(logprobs[scored].argmax())]
            elif request.temperature:
                weights = ((logprobs - logprobs.max()) / request.temperature).exp()
                token = int(torch.multinomial(weights, 1, generator=random))
            else:
                token = int(logprobs.argmax())
            scores = dict(zip(scored, logprobs[scored].tolist(), strict=True))
            yield Step([token], self.name, logprobs=scores, stopped=token in self._end_ids)
            if token in self._end_ids:
                return
            inputs = embed(torch.tensor([[token]], device=self._device))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
