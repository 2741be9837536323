"""Many concurrent queries on one gRPC call."""

import asyncio
from collections.abc import AsyncIterator
from itertools import count

from telecine._transport import wire
from telecine.errors import RequestError
from telecine.types import Answer
from telecine_proto import pb, rpc

# The server stops reading after this many, and a cancellation must not wait behind a query.
_MAX_UNANSWERED = 256


class EvaluationStream:
    """One Evaluate call, on which many tasks send queries and each awaits its own answer."""

    def __init__(self, stub: "rpc.InferenceServiceAsyncStub", address: str) -> None:
        self._address = address
        self._ids = map(str, count())
        self._slots = asyncio.Semaphore(_MAX_UNANSWERED)
        self._outbox = asyncio.Queue[pb.EvaluateRequest | None]()
        self._pending: dict[str, asyncio.Future[pb.EvaluateResponse | None]] = {}
        ended = RequestError("UNAVAILABLE", f"the server at {address} ended the stream")
        self._failure: BaseException = ended  # What its unanswered queries raise when it ends.
        self._call = stub.Evaluate(self._requests())
        self._reader = asyncio.create_task(self._read_responses())
        self._reader.add_done_callback(self._fail_pending)

    async def answer(self, query: pb.Query) -> Answer:
        """Cancelling this stops the query's work on the server."""
        async with self._slots:
            if self.has_ended:
                raise self._failure
            request = pb.EvaluateRequest(id=next(self._ids), query=query)
            future = self._pending[request.id] = asyncio.get_running_loop().create_future()
            self._outbox.put_nowait(request)
            try:
                response = await future
            except asyncio.CancelledError:
                self._outbox.put_nowait(pb.EvaluateRequest(id=request.id, cancel=True))
                raise
            finally:
                del self._pending[request.id]
        if response is None:
            raise self._failure
        if response.HasField("failure"):
            raise wire.decode_failure(response.failure)
        return wire.decode_answer(response.answer)

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    def close(self) -> None:
        """Cancels the queries that are still unanswered."""
        if not self.has_ended:
            self._failure = asyncio.CancelledError()
        self._outbox.put_nowait(None)
        self._reader.cancel()
        self._call.cancel()

    async def _requests(self) -> AsyncIterator[pb.EvaluateRequest]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read_responses(self) -> None:
        try:
            with wire.grpc_errors(self._address):
                async for response in self._call:
                    future = self._pending.get(response.id)
                    if future and not future.done():
                        future.set_result(response)
        except RequestError as error:
            # The end of the stream is no one query's fault, so none may be recorded as failed.
            self._failure = error if error.ends_run else RequestError("UNAVAILABLE", error.message)

    def _fail_pending(self, reader: object) -> None:
        for future in self._pending.values():
            if not future.done():
                future.set_result(None)
