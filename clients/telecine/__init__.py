"""The telecine client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from telecine.errors import RequestError, TelecineError
from telecine.types import (
    Answer,
    FramePlan,
    Image,
    MediaId,
    MediaReceipt,
    Message,
    Query,
    Receipt,
    Result,
    ServerInfo,
    ServerPath,
    SpeechSegment,
    TokenLogprob,
    Transcript,
    Video,
)

if TYPE_CHECKING:
    from telecine._transport.channel import Credentials
    from telecine.async_client import AsyncClient
    from telecine.client import Client

__all__ = [
    "Answer",
    "AsyncClient",
    "Client",
    "Credentials",
    "FramePlan",
    "Image",
    "MediaId",
    "MediaReceipt",
    "Message",
    "Query",
    "Receipt",
    "RequestError",
    "Result",
    "ServerInfo",
    "ServerPath",
    "SpeechSegment",
    "TelecineError",
    "TokenLogprob",
    "Transcript",
    "Video",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Imports the clients on first use, so that commands such as `score` do not load gRPC."""
        modules = {
            "AsyncClient": "async_client",
            "Client": "client",
            "Credentials": "_transport.channel",
        }
        if name not in modules:
            raise AttributeError(f"module 'telecine' has no attribute {name!r}")
        return getattr(import_module(f"telecine.{modules[name]}"), name)
