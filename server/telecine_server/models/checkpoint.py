"""A model's files: finding them, reading chosen weights, and naming them by content."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from huggingface_hub import get_safetensors_metadata, snapshot_download
from safetensors import SafetensorError, safe_open

from telecine_server.errors import CannotStart, first_line
from telecine_server.logs import progress
from telecine_server.storage.file_hashes import FileHashes
from telecine_server.storage.media_file import hash_file

# No pickles, since loading one runs it.
_SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model"]
_CODE = ["*.py"]
_WEIGHTS = ["*.safetensors"]
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    """A model's files, in a folder or on the hub. Only `fetch_weights` downloads weights."""

    def __init__(self, name: str, revision: str | None = None, with_code: bool = False) -> None:
        self.name = name
        self._settings = _SETTINGS + _CODE if with_code else _SETTINGS
        self.folder = fetch_folder(name, self._settings, revision)
        self.revision = "" if Path(name).is_dir() else self.folder.name
        try:
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
            self.model_type: str = self.config["model_type"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CannotStart(f"{name} has no config.json that names a model_type") from error

    def fetch_weights(self) -> None:
        if self.revision:
            with progress(f"fetching the weights of {self.name}", self._amount_fetched):
                fetch_folder(self.name, _WEIGHTS, self.revision)
        if not self._files(_WEIGHTS):
            raise CannotStart(f"{self.name} has no .safetensors weights")

    def _amount_fetched(self) -> str:
        """The hub's cache keeps whole and partial files in a folder beside the snapshots."""
        size = 0
        for path in self.folder.parents[1].glob("blobs/*"):
            with suppress(FileNotFoundError):  # A partial file is renamed when it is whole.
                size += path.stat().st_blocks * 512
        return f"with {size / 1e9:.1f} GB on disk"

    def _files(self, patterns: list[str]) -> list[Path]:
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def weights(self, prefix: str) -> dict[str, torch.Tensor]:
        """Returns the tensors whose names start with the prefix, named without it."""
        found: dict[str, torch.Tensor] = {}
        for path in self._files(_WEIGHTS):
            with _opened(path) as file:
                names = [name for name in file.offset_keys() if name.startswith(prefix)]
                found |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        return found

    def weights_dtype(self) -> torch.dtype | None:
        """Returns the format of most of the unquantised weights, from the files' headers."""
        counts = Counter[str]()
        for path in self._files(_WEIGHTS):
            with _opened(path) as file:
                for tensor in map(file.get_slice, file.offset_keys()):
                    counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
        if not counts and self.revision:
            try:
                headers = get_safetensors_metadata(self.name, revision=self.revision)
            except Exception as error:  # The hub's client raises its HTTP library's errors too.
                raise CannotStart(
                    f"{self.name} names no dtype in its config, and the headers of its "
                    f".safetensors weights cannot be fetched: {first_line(error)}"
                ) from error
            counts.update(headers.parameter_count)
        return next((_FLOATS[name] for name, _ in counts.most_common() if name in _FLOATS), None)

    def digest(self, cache_dir: Path | None = None) -> str:
        return files_digest(self._files(self._settings + _WEIGHTS), cache_dir)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise CannotStart(f"{path} is damaged: {error}") from error


def fetch_folder(name: str, patterns: list[str], revision: str | None = None) -> Path:
    if Path(name).is_dir():
        if revision:
            raise CannotStart(f"{name} is a folder, and only a hub name has revisions")
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise CannotStart(
            f"{name} is not a folder, and cannot be fetched from the hub: {first_line(error)}"
        ) from error


def files_digest(paths: list[Path], cache_dir: Path | None = None) -> str:
    """With a cache folder, a large file that has not changed is not read again."""
    hashes = FileHashes(cache_dir).of(paths) if cache_dir else map(hash_file, paths)
    return digest({path.name: each for path, each in zip(paths, hashes, strict=True)})


def digest(settings: Any, tensors: Mapping[str, torch.Tensor] | None = None) -> str:
    hasher = blake3(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in sorted((tensors or {}).items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
