"""The telecine client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from telecine.answer import (
    Answer,
    FramePlan,
    MediaReceipt,
    Receipt,
    Result,
    ServerInfo,
    SpeechSegment,
    TokenLogprob,
    Transcript,
)
from telecine.errors import RequestError, TelecineError
from telecine.query import Image, MediaId, Message, Query, ServerPath, Video

if TYPE_CHECKING:
    from telecine.async_client import AsyncClient
    from telecine.channel import Credentials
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
        """The clients import gRPC, which commands such as `score` have no need to wait for."""
        modules = {"AsyncClient": "async_client", "Client": "client", "Credentials": "channel"}
        if name not in modules:
            raise AttributeError(f"module 'telecine' has no attribute {name!r}")
        return getattr(import_module(f"telecine.{modules[name]}"), name)
