"""A whole server in this process, with no listener."""

from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from telecine._transport import wire
from telecine_proto import pb
from telecine_server.assembly import assemble
from telecine_server.config import Settings


def settings_for(model, folder, **changes):
    """Those of `telecine serve` on the transformers engine, which may read any file in place."""
    unset = dict.fromkeys(Settings.__annotations__)
    defaults = {
        "model": str(model),
        "engine": "transformers",
        "speech_model": "openai/whisper-tiny",
        "trust_remote_code": False,
        "decode_timeout": 60,
        "cache_dir": folder / "cache",
        "media_roots": [Path("/")],
        "replicas_on_host": 1,
        **dict.fromkeys(("sampler", "decoder", "dtype"), "auto"),
        **{f"{part}_options": {} for part in ("vllm", "video", "image")},
        **{f"{tier}_cache_bytes": 10**9 for tier in ("device", "host", "disk")},
        "upload_bytes": 10**9,
    }
    return Settings(**unset | defaults | changes)


@asynccontextmanager
async def in_process(settings):
    async with assemble(settings) as (service, _):

        async def generate(query):
            parts = (part for message in query.messages for part in message.parts)
            files = {part.source for part in parts if not isinstance(part, str)}
            media = {file: pb.Media(path=str(Path(file).resolve())) for file in files}
            request = wire.encode_query(query, media)
            return wire.decode_answer(await service._pipeline.answer(request))

        yield SimpleNamespace(generate=generate, info=service.info)
