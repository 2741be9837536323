"""A run's folder: its settings, and every answer as it arrives."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from telecine.answer import Answer
from telecine.errors import TelecineError
from telecine.evals.files import read_text, write_json

FORMAT_VERSION = 1


class Record(BaseModel):
    """One line of answers.jsonl. A later line with the same id replaces an earlier one."""

    id: str
    group: str  # The video that the question is about.
    answer: Answer | None = None
    error: str | None = None
    latency_seconds: float
    # Which start of the command this came in, and how long after that start.
    sitting: int
    elapsed_seconds: float


class RunFolder:
    def __init__(self, path: Path, journal: BinaryIO, history: list[Record]) -> None:
        self.path, self._journal, self.history = path, journal, history
        self.sitting = 1 + max((record.sitting for record in history), default=0)
        self.latest = {record.id: record for record in history}

    def is_answered(self, item_id: str) -> bool:
        return item_id in self.latest and self.latest[item_id].answer is not None

    def add(self, record: Record) -> None:
        self._journal.write(record.model_dump_json().encode() + b"\n")
        self._journal.flush()
        self.history.append(record)
        self.latest[record.id] = record


@contextmanager
def open_run(path: Path, settings: dict[str, Any], context: dict[str, Any]) -> Iterator[RunFolder]:
    """Start a run, or resume one with the same `settings`. `context` is only recorded."""
    if not (path / "run.json").exists() and path.is_dir() and any(path.glob("[!.]*")):
        raise TelecineError(f"{path} holds other files and is not a run: choose another --out")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise TelecineError(f"another telecine is writing to {path}") from None
    with lock:
        if (path / "run.json").exists():
            _check_settings(path, settings)
        else:
            write_json(
                path / "run.json",
                {"format_version": FORMAT_VERSION, "settings": settings, **context},
            )
        with (path / "answers.jsonl").open("a+b") as journal:
            yield RunFolder(path, journal, _recover(journal, path))
            os.fsync(journal.fileno())


def _check_settings(path: Path, settings: dict[str, Any]) -> None:
    try:
        run = json.loads(read_text(path / "run.json"))
        if (version := run["format_version"]) != FORMAT_VERSION:
            raise TelecineError(f"{path} is in run format {version}, which needs a newer telecine")
        changes = [
            f"{name} was {json.dumps(run['settings'][name])}, and is now {json.dumps(value)}"
            for name, value in settings.items()
            if run["settings"][name] != value
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise TelecineError(f"{path / 'run.json'} is damaged, or not telecine's") from error
    if changes:
        raise TelecineError(f"cannot resume {path}: {'; '.join(changes)}. Choose another --out")


def _recover(journal: BinaryIO, path: Path) -> list[Record]:
    journal.seek(0)
    *lines, unfinished = journal.read().split(b"\n")
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(Record.model_validate_json(line))
        except ValidationError as error:
            raise TelecineError(
                f"line {number} of {path / 'answers.jsonl'} is damaged: delete it to ask again"
            ) from error
    # A line cut short by a crash is dropped, and its question asked again.
    journal.truncate(journal.tell() - len(unfinished))
    return records
