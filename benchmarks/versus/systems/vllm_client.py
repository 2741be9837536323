"""Asks vLLM's OpenAI-compatible server."""

import asyncio
import time
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.versus.systems.process import PeerFailed
from benchmarks.versus.work import QUESTIONS_AT_ONCE, Item, Job, Outcome, Reply

_BEST_DECODER = {"backend": "torchcodec", "seek_mode": "approximate"}
# The text before a file may be cached. A larger share of the prompt means that the file was too.
_PREAMBLE_SHARE = 0.25


class VllmClient:
    def __init__(self, url: str, at_best: bool, decode_threads: int) -> None:
        self._url, self._at_best = url, at_best
        # "opencv" names the loader that spreads frames evenly, as telecine does, with any decoder.
        self._loader: dict[str, object] = {"video_backend": "opencv"}
        if at_best:
            self._loader |= _BEST_DECODER | {"num_ffmpeg_threads": decode_threads}
        self.settings: dict[str, object] = {"video_loader": self._loader, "by_uuid": at_best}

    def is_up(self) -> bool:
        async def probe() -> bool:
            async with self._session() as session, session.get("/health") as response:
                return response.ok

        try:
            return asyncio.run(probe())
        except aiohttp.ClientError:
            return False

    def answer(self, job: Job) -> Outcome:
        try:
            return asyncio.run(self._answer(job))
        except aiohttp.ClientError as error:
            raise PeerFailed(f"vLLM went away: {error}") from error

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(self._url, timeout=aiohttp.ClientTimeout(total=None))

    async def _answer(self, job: Job) -> Outcome:
        turns = asyncio.Semaphore(max(QUESTIONS_AT_ONCE // len(job.items[0].prompts), 1))

        async def ask(item: Item) -> list[Reply]:
            async with turns:
                return await self._ask_about(session, job, item)

        async with self._session() as session:
            processed_before = await _files_processed(session)
            started = time.perf_counter()
            by_file = await asyncio.gather(*map(ask, job.items))
            seconds = time.perf_counter() - started
            processed = await _files_processed(session) - processed_before
        was_cold = processed >= len(job.items) and all(
            any(reply.cached_tokens < reply.prompt_tokens * _PREAMBLE_SHARE for reply in replies)
            for replies in by_file
        )
        answers = [
            reply
            for item, replies in zip(job.items, by_file, strict=True)
            for reply in replies[-len(item.prompts) :]
        ]
        return Outcome(seconds, answers, frozenset({"nowhere" if was_cold else "memory"}))

    async def _ask_about(self, session: aiohttp.ClientSession, job: Job, item: Item) -> list[Reply]:
        """The replies to the item's prompts, after that to any priming request."""
        kind = "video_url" if job.frames else "image_url"
        shown: dict[str, Any] = {"type": kind, kind: {"url": item.file.as_uri()}}
        options: dict[str, Any] = {"max_tokens": job.max_tokens}
        if job.frames:
            options["media_io_kwargs"] = {"video": self._loader | {"num_frames": job.frames}}
        replies = []
        if self._at_best:
            shown["uuid"] = f"{job.stamp}/{item.file.name}"  # Which also saves hashing the file.
        if self._at_best and len(item.prompts) > 1:
            # A request that ends with the video leaves a prefill that even a hybrid model can
            # share. The questions then go together, by uuid alone, so that nothing decodes again.
            priming = options | {"max_tokens": 1, "add_generation_prompt": False}
            replies.append(await _chat(session, [shown], priming))
            shown = shown | {kind: {}}
        asked = (
            _chat(session, [shown, {"type": "text", "text": t}], options) for t in item.prompts
        )
        return replies + await asyncio.gather(*asked)


async def _chat(
    session: aiohttp.ClientSession, content: list[dict[str, Any]], options: dict[str, Any]
) -> Reply:
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0, **options}
    request["chat_template_kwargs"] = {"enable_thinking": False}
    async with session.post("/v1/chat/completions", json=request) as response:
        if not response.ok:
            raise PeerFailed(f"vLLM answered {response.status}: {await response.text()}")
        body = await response.json()
    usage = body["usage"]
    return Reply(
        body["choices"][0]["message"]["content"] or "",
        usage["prompt_tokens"],
        usage["completion_tokens"],
        cached_tokens=(usage["prompt_tokens_details"] or {}).get("cached_tokens") or 0,
    )


async def _files_processed(session: aiohttp.ClientSession) -> float:
    """The misses of the multimodal cache so far."""
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    counts = {sample.name: sample.value for family in families for sample in family.samples}
    return counts["vllm:mm_cache_queries_total"] - counts["vllm:mm_cache_hits_total"]
