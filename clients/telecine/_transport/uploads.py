"""Gets local files to one server, once each."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import grpc

from telecine._transport.local_files import HashedFile, reading
from telecine.errors import RequestError
from telecine_proto import pb, rpc

_CHUNK_BYTES = 2**20
# More would only share the same disk and link, and delay the first file.
_AT_ONCE = 2


class Uploads:
    def __init__(self, stub: "rpc.InferenceServiceAsyncStub") -> None:
        self._stub = stub
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._delivered: set[str] = set()

    async def ensure(self, local: HashedFile, recheck: bool = False) -> None:
        """`recheck` asks again about a file that the server had earlier."""
        async with self._locks[local.id]:
            if recheck or local.id not in self._delivered:
                if not await self._has(local):
                    async with self._turns:
                        with reading(local.file):
                            await self._send(local)
                self._delivered.add(local.id)

    async def _has(self, local: HashedFile) -> bool:
        # The path is only a hint, so a name that is not Unicode may go mangled.
        path = str(local.file) if isinstance(local.file, Path) else ""
        search = pb.FindMediaRequest(
            media_id=local.id, path=path.encode(errors="replace").decode(), size=local.size
        )
        return bool((await self._stub.FindMedia(search)).found)

    async def _send(self, local: HashedFile) -> None:
        file, call = local.file, self._stub.UploadMedia()
        try:
            # A write to a call that the server has refused fails; the call's status says why.
            with file.open("rb") as stream, suppress(asyncio.InvalidStateError):
                while chunk := await asyncio.to_thread(stream.read, _CHUNK_BYTES):
                    await call.write(pb.UploadMediaRequest(chunk=chunk, size=local.size))
                await call.done_writing()
            stored: str = (await call).media_id
        except grpc.aio.AioRpcError as error:
            # This is all that gRPC says when the connection goes in the middle of a write.
            if error.code() == grpc.StatusCode.INTERNAL and "from Core" in str(error.details()):
                raise RequestError(
                    "UNAVAILABLE", f"the server went away while {file} was sent"
                ) from None
            raise
        finally:
            call.cancel()
        if stored != local.id:
            raise RequestError("ABORTED", f"{file} changed while it was being uploaded")
