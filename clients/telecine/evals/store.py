"""A run's folder: its settings, and every answer as it arrives."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic import BaseModel, TypeAdapter, ValidationError

from telecine.errors import TelecineError
from telecine.evals.files import read_json, read_text, write_json
from telecine.types import Answer, ServerInfo

FORMAT_VERSION = 1

# What a run was made with, if it is older than the setting and so does not record it.
_UNRECORDED: dict[str, Any] = {
    "server_options": {},
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "seed": 0,
    "stop": [],
    "thinking": False,
    "template_options": {},
    **dict.fromkeys(("all_subtitles", "transcript", "blind", "choices", "rotations"), False),
    "durations": [],
    "domains": [],
    "task_types": [],
    "sample": None,
}
_SHOWN_CHARACTERS = 120


class RunStopped(TelecineError):
    """Not one question's fault, so the run does not go on."""


class Record(BaseModel):
    """One line of answers.jsonl. A later line with the same id replaces an earlier one."""

    id: str
    group: str  # The video or image that the question is about.
    answer: Answer | None = None
    error: str | None = None
    latency_seconds: float
    # Which start of the command this came in, and how long after that start.
    sitting: int
    elapsed_seconds: float
    prompt: str = ""  # Its text, with the middle of a long one left out.
    replica: str = ""  # The one that answered, if there were several.


class Attempt(BaseModel):
    """One start of the command that had questions to ask."""

    started: str
    seconds: float
    client: dict[str, str]
    servers: list[ServerInfo]
    groups_at_once: int


class About(BaseModel, extra="allow"):
    """run.json."""

    format_version: int
    settings: dict[str, Any]
    server: ServerInfo | None = None
    title: str | None = None
    data: str | None = None


_ATTEMPTS = TypeAdapter(dict[int, Attempt])


class Run:
    """A folder as it is now, for reading."""

    def __init__(self, path: Path) -> None:
        self.path, self.about = path, _read_about(path)
        self.history = _read_journal(path / "answers.jsonl")
        self.latest = {record.id: record for record in self.history}
        file = path / "sittings.json"
        self.attempts = read_json(file, _ATTEMPTS, "telecine's") if file.exists() else {}

    @property
    def settings(self) -> dict[str, Any]:
        return self.about.settings

    def setting(self, name: str) -> Any:
        return self.settings.get(name, _UNRECORDED.get(name))

    def answer(self, item_id: str) -> Answer | None:
        return self.latest[item_id].answer if item_id in self.latest else None

    @property
    def failures(self) -> dict[str, str]:
        return {key: record.error for key, record in self.latest.items() if record.error}


class RunFolder(Run):
    """A folder that this process alone may write to."""

    def __init__(self, path: Path, journal: BinaryIO) -> None:
        super().__init__(path)
        self._journal = journal

    def add(self, record: Record) -> None:
        self._journal.write(record.model_dump_json().encode() + b"\n")
        self._journal.flush()
        self.history.append(record)
        self.latest[record.id] = record

    def next_attempt(self) -> int:
        return 1 + max([0, *self.attempts, *(record.sitting for record in self.history)])

    def save_attempt(self, number: int, sitting: Attempt) -> None:
        self.attempts[number] = sitting
        write_json(self.path / "sittings.json", _ATTEMPTS.dump_python(self.attempts, mode="json"))

    def require(self, **settings: Any) -> None:
        """The run goes on only with the settings that it has."""
        settings = json.loads(json.dumps(settings))
        if changes := differences({name: self.setting(name) for name in settings}, settings):
            named = [f"{name} was {old}, and is now {new}" for name, old, new in changes]
            raise RunStopped(f"cannot resume {self.path}: {'; '.join(named)}. Choose another --out")

    def learn(self, **settings: Any) -> None:
        """For settings that are known only once work has begun."""
        if new := {name: value for name, value in settings.items() if name not in self.settings}:
            self.settings.update(new)
            write_json(self.path / "run.json", self.about.model_dump(mode="json"))
        self.require(**settings)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each setting that differs, with both values as short texts."""
    found = []
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [(f"{name}.{inner}", *pair) for inner, *pair in differences(before, after)]
        elif before != after:
            texts = [json.dumps(value, ensure_ascii=False) for value in (before, after)]
            # Long texts, such as prompts, are shown from just before they part.
            parting = next((n for n, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
            start = max(parting - _SHOWN_CHARACTERS // 2, 0)
            found.append((name, *(_excerpt(text, start) for text in texts)))
    return [(name, before, after) for name, before, after in found]


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    return "…" * bool(start) + text[start:end] + "…" * (len(text) > end)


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
        if not (path / "run.json").exists():
            about = {"format_version": FORMAT_VERSION, "settings": settings, **context}
            write_json(path / "run.json", about)
        with (path / "answers.jsonl").open("a+b") as journal:
            folder = RunFolder(path, journal)
            folder.require(**{name: settings[name] for name in ["benchmark"] if name in settings})
            folder.require(**settings)
            # A line cut short by a crash is dropped, and its question asked again.
            journal.seek(0)
            journal.truncate(journal.read().rfind(b"\n") + 1)
            yield folder
            os.fsync(journal.fileno())


def _read_about(path: Path) -> About:
    if not (path / "run.json").is_file():
        raise TelecineError(f"{path} is not a run: it has no run.json")
    try:
        about = json.loads(read_text(path / "run.json"))
        if (version := about["format_version"]) != FORMAT_VERSION:
            raise TelecineError(f"{path} is in run format {version}, which needs a newer telecine")
        return About.model_validate(about)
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
