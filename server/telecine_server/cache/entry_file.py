"""A cache entry on disk: a safetensors file that holds one tensor and its checksum."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file

from telecine_server.models.checkpoint import digest
from telecine_server.storage.shared_memory import shared_empty

FORMAT_VERSION = 1

_LENGTH_BYTES = 8
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}


class DamagedEntry(Exception):
    """The file was read whole, and is not what was written."""


def write_entry(path: Path, key: str, tokens: torch.Tensor) -> None:
    tokens = tokens.cpu()
    save_file({"tokens": tokens}, path, _metadata(key, tokens))


def read_entry(path: Path, key: str) -> torch.Tensor:
    """Raises OSError if the file cannot be read, which says nothing of what it holds.

    safetensors' own reader maps the file, so a read error would kill the server with SIGBUS.
    """
    with path.open("rb") as file:
        rest = os.fstat(file.fileno()).st_size - _LENGTH_BYTES
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_bytes > rest:
            raise DamagedEntry("it is cut short")
        try:
            header = json.loads(file.read(header_bytes))
            dtype, metadata = _DTYPES[header["tokens"]["dtype"]], header["__metadata__"]
            data = torch.empty(rest - header_bytes, dtype=torch.uint8, device="meta")
            shape = data.view(dtype).view(header["tokens"]["shape"]).shape
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise DamagedEntry("its header does not describe it") from error
        tokens = shared_empty(shape, dtype)
        file.readinto(tokens.flatten().view(torch.uint8).numpy().data)
    if metadata != _metadata(key, tokens):
        raise DamagedEntry("its checksum does not match")
    return tokens


def _metadata(key: str, tokens: torch.Tensor) -> dict[str, str]:
    checksum = digest(key, {"tokens": tokens})
    return {"format_version": str(FORMAT_VERSION), "checksum": checksum}
