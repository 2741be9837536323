"""What the soak's clients send, and the faults that they can see."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import grpc
import PIL.Image

from telecine import Answer, AsyncClient, Image, MediaId, Message, Query, RequestError, Video
from telecine_proto import pb, rpc
from telecine_server.config import ServerConfig
from tests.support.media import ball, clip

_SAME_PROBABILITY = 0.05  # bfloat16 sums differ with the batch.
_PATIENCE_S = 600
_ALBUMS = 6
_IN_USE_BYTES = 10**8  # More than all the uploads that queries hold.


def album(folder: Path, number: int, images: int) -> Query:
    """A prompt of small images, each unlike any other in any album."""
    paths = [folder / f"{number}-{n}.png" for n in range(images)]
    for n, path in enumerate(paths):
        PIL.Image.new("RGB", (32, 32), (40 * number, n % 256, n // 256 * 60)).save(path)
    return Query([Message([*map(Image, paths), "Which?"])], choices=["A", "B"])


class Load:
    """Each of its public methods is one client's work until a time on the monotonic clock."""

    def __init__(self, folder: Path, videos: int, album_images: int) -> None:
        self._albums = [album(folder, number, album_images) for number in range(_ALBUMS)]
        self._videos = [clip(folder / f"{n}.mp4", 30, seed=900 + n) for n in range(videos)]
        ball("red", size=(160, 120)).save(folder / "ball.png")
        self._image, cut = Image(folder / "ball.png"), folder / "cut.mp4"
        cut.write_bytes(self._videos[0].read_bytes()[:3000])
        self._bad = [
            Query([Message([Video(cut), "?"])]),
            Query([Message([Image(cut), "?"])]),
            Query([Message([Video(MediaId("0" * 64)), "?"])]),
            Query([Message("?")], top_p=7),
            Query([Message([Video(self._videos[0], 5000), "?"])]),
        ]
        self._first_answers: dict[str, float] = {}
        self.outcomes, self.faults = Counter[str](), list[str]()

    def _good(self, dice: random.Random) -> Query:
        video = Video(dice.choice(self._videos), dice.randint(1, 12))
        parts = dice.choice([[video], [video], [video, self._image], [self._image], []])
        written = {"max_tokens": dice.randint(1, 8), "thinking": False}
        options = dice.choice(
            [
                *[{"choices": ["A", "B"]}] * 3,
                written | {"stop": ["e"]},
                written | {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
                written | {"presence_penalty": 1.5, "logprobs": 2},
            ]
        )
        return Query([Message([*parts, "Why" + "?" * dice.randint(0, 20)])], **options)

    async def ask_mixed(self, client: AsyncClient, dice: random.Random, until: float) -> None:
        with client.batch() as in_batch:
            while time.monotonic() < until:
                roll, ask = dice.random(), dice.choice([client.generate, in_batch])
                if roll < 0.05:
                    with suppress(RequestError):
                        await ask(dice.choice(self._bad))
                        self.faults.append("a bad request was answered")
                    self.outcomes["bad"] += 1
                else:
                    cancel_after = dice.uniform(0, 2) ** 2 if roll < 0.1 else None
                    await self._ask(ask, self._good(dice), "good", cancel_after)

    async def ask_albums(self, client: AsyncClient, dice: random.Random, until: float) -> None:
        while time.monotonic() < until:
            cancel_after = dice.uniform(0, 20) if dice.random() < 0.2 else None
            await self._ask(client.generate, dice.choice(self._albums), "albums", cancel_after)

    async def abort_uploads(self, address: str, dice: random.Random, until: float) -> None:
        """Each states a size of nearly the whole budget, and is cancelled or ends short."""
        size = ServerConfig.upload_bytes - _IN_USE_BYTES
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = rpc.InferenceServiceStub(channel)
            while time.monotonic() < until:
                call = stub.UploadMedia()
                chunk = bytes(dice.choice([1, 1000, 2**20]))
                await call.write(pb.UploadMediaRequest(chunk=chunk, size=size))
                await asyncio.sleep(dice.uniform(0, 1))
                if dice.random() < 0.5:
                    call.cancel()
                else:
                    await call.done_writing()
                if (code := (await call.code()).name) not in ("CANCELLED", "INVALID_ARGUMENT"):
                    self.faults.append(f"an aborted upload ended with {code}")
                self.outcomes["aborted_uploads"] += 1

    async def _ask(
        self,
        ask: Callable[[Query], Awaitable[Answer]],
        query: Query,
        outcome: str,
        cancel_after: float | None,
    ) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_S if cancel_after is None else cancel_after):
                answer = await ask(query)
        except (RequestError, TimeoutError) as error:
            if cancel_after is not None and isinstance(error, TimeoutError):
                self.outcomes["cancelled"] += 1
            else:
                self.faults.append(repr(error))
            return
        self.outcomes[outcome] += 1
        if query.choices:
            now = answer.choice_probabilities["A"]
            if abs(self._first_answers.setdefault(str(query), now) - now) > _SAME_PROBABILITY:
                self.faults.append(f"another answer to {query}"[:300])
