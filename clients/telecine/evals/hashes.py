"""Hashes the inputs of questions. A run keeps its files' hashes, so it reads each file once."""

import asyncio
import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress

from blake3 import blake3

from telecine._transport.router import Router
from telecine._transport.uploads import FileHasher
from telecine.errors import TelecineError, first_error
from telecine.evals.backends.model import Model
from telecine.evals.files import File, digest
from telecine.evals.group import Inputs
from telecine.evals.progress import ProgressBar
from telecine.evals.store import Digests, RunFolder

_DIGEST_CHARACTERS = 32
_EMPTY = blake3().hexdigest()  # FileHasher refuses an empty file, which subtitles may be.


class InputHasher:
    """Names inputs by their content, wherever their files are and whenever they were written."""

    def __init__(self, folder: RunFolder, router: Router[Model]) -> None:
        self._hasher = router.hasher or FileHasher()  # Uploads need the same hashes.
        self._path = folder.path / "hashes.jsonl"
        self._by_file: dict[File, str] = {}
        self._by_version: dict[str, str] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, TypeError):  # A damaged line only costs a reading.
                self._by_version.update(json.loads(line))

    async def digests(self, inputs: Inputs) -> Digests:
        """A digest of each input that can be had."""
        found = {}
        for name, parts in inputs.items():
            if parts is not None:
                texts = [p if isinstance(p, str) else await self.hash(p) for p in parts]
                found[name] = digest(*texts)[:_DIGEST_CHARACTERS]
        return found

    async def hash(self, file: File) -> str:
        """The hash of a file's bytes, which is also its id in a server's receipts."""
        if file not in self._by_file:
            size, version = _stat(file)
            if version not in self._by_version:
                self._save(version, (await self._hasher.hash(file)).id if size else _EMPTY)
            self._by_file[file] = self._by_version[version]
        return self._by_file[file]

    async def hash_all(self, files: Iterable[File]) -> None:
        """Reads, several at once, those of the files that may have changed."""
        unread = [file for file in dict.fromkeys(files) if _stat(file)[1] not in self._by_version]
        if not unread:
            return

        async def read(file: File) -> None:
            await self.hash(file)
            progress.advance()

        with ProgressBar(0, len(unread), "checking files") as progress, first_error():
            async with asyncio.TaskGroup() as tasks:
                for file in unread:
                    tasks.create_task(read(file))

    def _save(self, version: str, content_hash: str) -> None:
        if version not in self._by_version:  # Another question may have waited for the same file.
            with self._path.open("a") as lines:
                lines.write(json.dumps({version: content_hash}) + "\n")
            self._by_version[version] = content_hash


def _stat(file: File) -> tuple[int, str]:
    """A file's size, and a version that changes with its bytes but not when its folder moves."""
    if isinstance(file, zipfile.Path):
        member = file.root.getinfo(file.at)
        return member.file_size, f"{file.at} {member.file_size} {member.CRC}"
    try:
        stat = file.stat()
    except OSError as error:
        raise TelecineError(f"cannot read {file}: {error.strerror}") from error
    # A copy can keep a file's modification time, but never its change time.
    times = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
    return stat.st_size, f"{file.name} {stat.st_size} {stat.st_ino} {times}"
