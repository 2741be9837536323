"""One Evaluate call, which many tasks can put queries on and await separately."""

import asyncio
from collections.abc import AsyncIterator
from itertools import count

from telecine._transport import wire
from telecine.errors import RequestError
from telecine.types import Answer
from telecine_proto import pb, rpc


class EvaluationStream:
    def __init__(self, stub: "rpc.InferenceServiceAsyncStub", address: str) -> None:
        self._address = address
        self._ids = map(str, count())
        self._outbox = asyncio.Queue[pb.EvaluateRequest | None]()
        self._waiting: dict[str, asyncio.Future[pb.EvaluateResponse | RequestError]] = {}
        self._call = stub.Evaluate(self._requests())
        self._reader = asyncio.create_task(self._read())

    async def answer(self, query: pb.Query) -> Answer:
        request = pb.EvaluateRequest(id=next(self._ids), query=query)
        arrival = self._waiting[request.id] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait(request)
        try:
            response = await arrival
        finally:
            del self._waiting[request.id]
        if isinstance(response, RequestError):
            raise response
        if response.HasField("failure"):
            raise wire.decode_failure(response.failure)
        return wire.decode_answer(response.answer)

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    def close(self) -> None:
        """Cancels the queries that are still unanswered."""
        self._outbox.put_nowait(None)
        for arrival in self._waiting.values():
            arrival.cancel()
        self._reader.cancel()
        self._call.cancel()

    async def _requests(self) -> AsyncIterator[pb.EvaluateRequest]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read(self) -> None:
        """Whatever ends the stream is no one query's fault."""
        end = RequestError("UNAVAILABLE", f"the server at {self._address} ended the stream")
        try:
            with wire.calling(self._address):
                async for response in self._call:
                    if (arrival := self._waiting.get(response.id)) and not arrival.done():
                        arrival.set_result(response)
        except RequestError as error:
            end = error if error.ends_run else RequestError(end.code, error.message)
        finally:
            for arrival in self._waiting.values():
                if not arrival.done():
                    arrival.set_result(end)
