"""Reads Video-MME from a folder as the hub ships it, with its archives unpacked or not."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import pyarrow
import pyarrow.parquet
from pydantic import Field, TypeAdapter, ValidationError

from telecine.errors import TelecineError
from telecine.evals.files import first_fault
from telecine.evals.video_mme.results import (
    Duration,
    Label,
    Question,
    VideoResults,
    check_questions,
)

File = Path | zipfile.Path

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi")
_FOLDER_DEPTH = 2  # Enough for videos_chunked_01/data/, which unzipping by a click makes.
_NAMED_MISSING = 5


class _Row(Question):
    video_id: Label
    duration: Duration
    domain: Label
    sub_category: Label
    videoID: Label
    question: str
    options: Annotated[list[str], Field(min_length=4, max_length=4)]
    response: str = ""


@dataclass(frozen=True)
class Entry:
    video: VideoResults  # With no responses yet.
    file: File
    size_bytes: int
    subtitles: File | None


def read_dataset(folder: Path) -> list[Entry]:
    table = _find_table(folder)
    videos: dict[str, VideoResults] = {}
    names: dict[str, str] = {}
    for row in _read_rows(table):
        fields = row.model_dump()
        video = videos.setdefault(row.video_id, VideoResults(**fields, questions=[]))
        video.questions.append(Question(**fields))
        if names.setdefault(row.video_id, row.videoID) != row.videoID:
            raise TelecineError(f"{table} gives video {row.video_id} more than one videoID")
    check_questions(list(videos.values()), table)

    clips: dict[str, tuple[File, int]] = {}
    subtitles: dict[str, File] = {}
    for file, size in _files(folder):
        name = PurePosixPath(file.name)
        if name.suffix.lower() in _VIDEO_SUFFIXES:
            clips.setdefault(name.stem, (file, size))
        elif name.suffix.lower() == ".srt":
            subtitles.setdefault(name.stem, file)
    if missing := [name for name in names.values() if name not in clips]:
        shown = ", ".join(f"{name}.mp4" for name in missing[:_NAMED_MISSING])
        more = ", …" if len(missing) > _NAMED_MISSING else ""
        raise TelecineError(f"{folder} lacks {len(missing)} of {len(names)} videos: {shown}{more}")
    return [Entry(videos[key], *clips[name], subtitles.get(name)) for key, name in names.items()]


def _find_table(folder: Path) -> Path:
    if not folder.is_dir():
        raise TelecineError(f"{folder} is not a folder")
    tables = sorted(folder.glob("videomme/[!.]*.parquet")) or sorted(folder.glob("[!.]*.parquet"))
    if len(tables) != 1:
        raise TelecineError(
            f"{folder} must hold one question table, videomme/test-00000-of-00001.parquet, "
            f"and has {len(tables)}"
        )
    return tables[0]


def _read_rows(path: Path) -> list[_Row]:
    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise TelecineError(f"{path} is not a readable Parquet file: {error}") from error
    needed = [name for name, field in _Row.model_fields.items() if field.is_required()]
    if missing := [name for name in needed if name not in table.column_names]:
        raise TelecineError(f"{path} has no column {', '.join(missing)}")
    try:
        return TypeAdapter(list[_Row]).validate_python(table.select(needed).to_pylist())
    except ValidationError as error:
        raise TelecineError(f"{path}: {first_fault(error, 'row')}") from error


def _files(folder: Path) -> Iterator[tuple[File, int]]:
    """Each file with its size: first the unpacked ones, which a server can read in place."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        deepest = len(Path(parent).relative_to(folder).parts) >= _FOLDER_DEPTH
        folders[:] = [] if deepest else sorted(f for f in folders if not f.startswith("."))
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file():
                yield path, path.stat().st_size
    for path in sorted(folder.glob("[!.]*.zip")):
        try:
            root = zipfile.Path(path)
        except (zipfile.BadZipFile, OSError) as error:
            raise TelecineError(f"{path} is damaged or incomplete: {error}") from error
        for member in root.root.infolist():
            yield root / member.filename, member.file_size
