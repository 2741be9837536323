"""A whole server in this process, with no listener."""

from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from telecine._transport import wire
from telecine_proto import pb
from telecine_server.api.protobuf import decode_request, encode_result
from telecine_server.assembly import assemble
from telecine_server.config import ServerConfig


def settings_for(model, folder, **changes):
    """The config of a server on the transformers engine, which may read any file in place."""
    defaults = {
        "engine": "transformers",
        "speech_model": "openai/whisper-tiny",
        "media_roots": [Path("/")],
    }
    return ServerConfig(str(model), folder / "cache", **(defaults | changes))


@asynccontextmanager
async def in_process(config, **replaced):
    """Yields the server's `info`, and a `generate` that takes and returns the client's types."""
    async with assemble(config, **replaced) as components:

        async def generate(query):
            parts = (part for message in query.messages for part in message.parts)
            files = {part.source for part in parts if not isinstance(part, str)}
            media = {file: pb.Media(path=str(Path(file).resolve())) for file in files}
            request = decode_request(wire.encode_query(query, media))
            return wire.decode_answer(encode_result(await components.pipeline.generate(request)))

        yield SimpleNamespace(generate=generate, info=components.info)
