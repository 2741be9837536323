"""One Evaluate call, which many tasks can put queries on and await separately."""

import asyncio
from collections.abc import AsyncIterator
from itertools import count

from telecine import wire
from telecine.answer import Answer
from telecine.errors import RequestError
from telecine_proto import pb, rpc


class EvaluationStream:
    def __init__(self, stub: "rpc.InferenceServiceAsyncStub", address: str) -> None:
        self._address = address
        self._ids = map(str, count())
        self._outbox = asyncio.Queue[pb.EvaluateRequest | None]()
        self._waiting: dict[str, asyncio.Future[pb.EvaluateResponse]] = {}
        self._call = stub.Evaluate(self._requests())
        self._reader = asyncio.create_task(self._read())

    async def answer(self, query: pb.Query) -> Answer:
        request = pb.EvaluateRequest(id=next(self._ids), query=query)
        arrival = self._waiting[request.id] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait(request)
        try:
            await asyncio.wait([arrival, self._reader], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[request.id]
        if not arrival.done():
            raise self._reader.result()
        if arrival.result().HasField("failure"):
            raise wire.decode_failure(arrival.result().failure)
        return wire.decode_answer(arrival.result().answer)

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    def close(self) -> None:
        """Cancels the queries that are still unanswered."""
        self._outbox.put_nowait(None)
        self._reader.cancel()
        self._call.cancel()

    async def _requests(self) -> AsyncIterator[pb.EvaluateRequest]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read(self) -> RequestError:
        """Returns what ended the stream, which is no one query's fault."""
        reason = f"the server at {self._address} ended the stream"
        try:
            with wire.calling(self._address):
                async for response in self._call:
                    if arrival := self._waiting.get(response.id):
                        arrival.set_result(response)
        except RequestError as error:
            if error.ends_run:
                return error
            reason = error.message
        return RequestError("UNAVAILABLE", reason)
