"""What to ask."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

DEFAULT_SERVER = "127.0.0.1:50051"


@dataclass(frozen=True)
class MediaId:
    """A file that the server already has, by the BLAKE3 hash of its bytes."""

    id: str


@dataclass(frozen=True)
class ServerPath:
    """A file under one of the server's media roots: absolute, or relative to a root."""

    path: str


# Uploaded when first used, unless the server has the same bytes.
LocalFile: TypeAlias = str | os.PathLike[str] | zipfile.Path
Source: TypeAlias = LocalFile | MediaId | ServerPath


@dataclass(frozen=True)
class Image:
    source: Source


@dataclass(frozen=True)
class Video:
    source: Source
    frames: int | None = None
    """How many frames to spread evenly. By default, the model's own processor picks them."""


Part: TypeAlias = str | Image | Video


@dataclass(frozen=True)
class Message:
    content: str | Sequence[Part]
    role: Literal["user", "assistant", "system"] = "user"

    @property
    def parts(self) -> Sequence[Part]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Query:
    messages: Sequence[Message]
    _: KW_ONLY
    choices: Sequence[str] = ()
    """Replies to choose among, in place of generating text."""
    max_tokens: int | None = None
    temperature: float = 0.0
    seed: int | None = None
    return_prompt_token_ids: bool = False
