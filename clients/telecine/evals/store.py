"""A run's folder: its settings, and every answer as it arrives."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic import BaseModel, TypeAdapter, ValidationError

from telecine.errors import TelecineError
from telecine.evals.files import read_json, read_text, write_json
from telecine.evals.registry import default_settings
from telecine.types import Answer, ServerInfo

FORMAT_VERSION = 1
_SHOWN_CHARACTERS = 120
# Digests of the whole data. They may change, once every answer is recorded with its own inputs.
_DATA_SETTINGS = "questions_digest", "examples_digest"

Digests = dict[str, str]  # Of a question's inputs, by their names.


class RunStopped(TelecineError):
    """An error that is no single question's fault, and so stops the run."""


class Record(BaseModel):
    """One line of answers.jsonl. A later line with the same id replaces an earlier one."""

    id: str
    group: str  # The video or image that the question is about.
    answer: Answer | None = None
    error: str | None = None
    latency_seconds: float
    sitting: int  # The number of the attempt that recorded it, under its stored name.
    elapsed_seconds: float  # Since that attempt began.
    prompt: str = ""  # Its text, with the middle of a long one left out.
    replica: str = ""  # The one that answered, if there were several.
    request_id: str = ""  # Of a failed request, in its server's log.
    inputs: Digests = {}
    changed: list[str] = []  # If it withdraws an answer, the inputs that have changed since.
    is_copy: bool = False  # Of an earlier line with the same inputs, so nothing was asked.


class Attempt(BaseModel):
    """One start of the command that had questions to ask. They are stored in sittings.json."""

    started: str
    seconds: float
    client: dict[str, str]
    servers: list[ServerInfo]
    groups_at_once: int


class RunMetadata(BaseModel, extra="allow"):
    """The contents of run.json."""

    format_version: int
    settings: dict[str, Any]
    server: ServerInfo | None = None
    title: str | None = None
    data: str | None = None


_ATTEMPTS = TypeAdapter(dict[int, Attempt])
_ADOPTED = TypeAdapter(dict[str, Digests])


class Run:
    """A run's folder as it was when opened, for reading."""

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, _read_metadata(path)
        self.history = _read_journal(path / "answers.jsonl")
        self.latest = {record.id: record for record in self.history}
        file = path / "sittings.json"
        self.attempts = read_json(file, _ATTEMPTS, "telecine's") if file.exists() else {}

    @property
    def settings(self) -> dict[str, Any]:
        return self.metadata.settings

    def setting(self, name: str) -> Any:
        """A run that is older than an option does not record it, and had its default."""
        return self.settings[name] if name in self.settings else self._defaults.get(name)

    def changed_settings(self, settings: Mapping[str, Any]) -> list[tuple[str, str, str]]:
        recorded = {name: self.setting(name) for name in settings}
        return differences(recorded, json.loads(json.dumps(settings)))

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {"server_options": {}, **default_settings(self.settings.get("benchmark"))}

    def finished_file(self, name: str) -> Path:
        """The path of a file that is written only when a run finishes."""
        if not (self.path / name).exists():
            raise TelecineError(f"{self.path} is not finished: run its command again to resume")
        return self.path / name

    def answer(self, item_id: str) -> Answer | None:
        return self.latest[item_id].answer if item_id in self.latest else None

    def is_cut_off(self, item_id: str) -> bool:
        """Whether the item's answer ended at its limit of tokens."""
        answer = self.answer(item_id)
        return answer is not None and answer.finish_reason == "length"

    def failure(self, item_id: str) -> str | None:
        """Why the item has no answer. None if it has one."""
        record = self.latest.get(item_id)
        if record and record.answer:
            return None
        return (record and record.error) or "no answer was recorded"

    @property
    def failures(self) -> dict[str, str]:
        return {key: record.error for key, record in self.latest.items() if record.error}


class RunFolder(Run):
    """A run's folder that this process has locked, for writing."""

    def __init__(self, path: Path, journal: BinaryIO) -> None:
        super().__init__(path)
        self._journal = journal
        file = path / "inputs.json"
        self._adopted = read_json(file, _ADOPTED, "telecine's") if file.exists() else {}

    def add(self, record: Record) -> None:
        self._journal.write(record.model_dump_json().encode() + b"\n")
        self._journal.flush()
        self.history.append(record)
        self.latest[record.id] = record

    def withdraw(self, item_id: str, changed: Sequence[str]) -> None:
        """Replaces an answer by an error, so that the item is asked again."""
        old = self.latest[item_id]
        self.add(
            Record(
                id=item_id,
                group=old.group,
                error=f"its {' and '.join(changed)} changed, and it has not been asked again",
                changed=list(changed),
                latency_seconds=0,
                sitting=old.sitting,
                elapsed_seconds=0,
            )
        )

    def inputs_of(self, record: Record) -> Digests:
        """Empty if they are not known."""
        return record.inputs or self._adopted.get(record.id, {})

    def adopt_inputs(self, inputs: Mapping[str, Digests]) -> None:
        """Saves, by id, the inputs of answers that were recorded without them."""
        self._adopted |= inputs
        write_json(self.path / "inputs.json", self._adopted)

    def next_attempt(self) -> int:
        return 1 + max([0, *self.attempts, *(record.sitting for record in self.history)])

    def save_attempt(self, number: int, attempt: Attempt) -> None:
        self.attempts[number] = attempt
        write_json(self.path / "sittings.json", _ATTEMPTS.dump_python(self.attempts, mode="json"))

    def require_settings(self, **settings: Any) -> None:
        """Stops the run if it was made with other values of these settings."""
        if changes := self.changed_settings(settings):
            named = [f"{name} was {old}, and is now {new}" for name, old, new in changes]
            raise RunStopped(f"cannot resume {self.path}: {'; '.join(named)}. Choose another --out")

    def add_settings(self, **settings: Any) -> None:
        """Records or checks settings that are known only once work has begun."""
        if new := {name: value for name, value in settings.items() if name not in self.settings}:
            self.replace_settings(new)
        self.require_settings(**settings)

    def replace_settings(self, settings: Mapping[str, Any]) -> None:
        self.settings.update(settings)
        write_json(self.path / "run.json", self.metadata.model_dump(mode="json"))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each setting that differs, with both values as short texts."""
    found = []
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [(f"{name}.{inner}", *pair) for inner, *pair in differences(before, after)]
        elif before != after:
            texts = [json.dumps(value, ensure_ascii=False) for value in (before, after)]
            # Long texts, such as prompts, are shown from just before they differ.
            same = next((n for n, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
            start = max(same - _SHOWN_CHARACTERS // 2, 0)
            found.append((name, *(_excerpt(text, start) for text in texts)))
    return [(name, before, after) for name, before, after in found]


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    before = "…" if start else ""
    after = "…" if len(text) > end else ""
    return before + text[start:end] + after


@contextmanager
def open_run(path: Path, settings: dict[str, Any], context: dict[str, Any]) -> Iterator[RunFolder]:
    """Starts a run, or resumes one with the same `settings`. `context` is only recorded."""
    if not (path / "run.json").exists() and path.is_dir() and any(path.glob("[!.]*")):
        raise TelecineError(f"{path} holds other files and is not a run: choose another --out")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise TelecineError(f"another telecine is writing to {path}") from None
    with lock:
        if not (path / "run.json").exists() or _may_start_afresh(path, settings):
            for name in "answers.jsonl", "sittings.json":
                (path / name).unlink(missing_ok=True)
            metadata = {"format_version": FORMAT_VERSION, "settings": settings, **context}
            write_json(path / "run.json", metadata)
        with (path / "answers.jsonl").open("a+b") as journal:
            folder = RunFolder(path, journal)
            if "benchmark" in settings:  # Alone first, since every other setting would differ too.
                folder.require_settings(benchmark=settings["benchmark"])
            answers = (record for record in folder.latest.values() if record.answer)
            free = _DATA_SETTINGS if all(map(folder.inputs_of, answers)) else ()
            folder.require_settings(**{k: v for k, v in settings.items() if k not in free})
            # A line cut short by a crash is dropped, and its question asked again.
            journal.seek(0)
            journal.truncate(journal.read().rfind(b"\n") + 1)
            yield folder
            os.fsync(journal.fileno())


def _may_start_afresh(path: Path, settings: Mapping[str, Any]) -> bool:
    """Whether a run stopped before its first answer, and its settings have since been changed."""
    if (path / "summary.json").exists():
        return False
    run = Run(path)
    if any(record.answer for record in run.history):
        return False
    is_same_benchmark = run.settings.get("benchmark") == settings.get("benchmark")
    return is_same_benchmark and bool(run.changed_settings(settings))


def _read_metadata(path: Path) -> RunMetadata:
    if not (path / "run.json").is_file():
        raise TelecineError(f"{path} is not a run: it has no run.json")
    try:
        metadata = json.loads(read_text(path / "run.json"))
        version = metadata["format_version"]
        if version != FORMAT_VERSION:
            raise TelecineError(f"{path} is in run format {version}, which needs a newer telecine")
        return RunMetadata.model_validate(metadata)
    except (ValueError, KeyError, TypeError) as error:
        raise TelecineError(f"{path / 'run.json'} is damaged, or not telecine's") from error


def _read_journal(path: Path) -> list[Record]:
    *lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(Record.model_validate_json(line))
        except ValidationError as error:
            raise TelecineError(
                f"line {number} of {path} is damaged: delete it to ask again"
            ) from error
    return records
