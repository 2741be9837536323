"""Reads Video-MME from the hub, or from a folder with its archives unpacked or not."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import Field

from telecine.errors import TelecineError
from telecine.evals import hub
from telecine.evals.files import File
from telecine.evals.multiple_choice.questions import (
    Dataset,
    Duration,
    Entry,
    Question,
    Select,
    by_video,
    check_found,
)
from telecine.evals.rows import Label, read_rows
from telecine.evals.tasks.video_mme.results import (
    TITLE,
    QuestionResult,
    VideoResults,
    check_questions,
    from_results,
)

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi")
_FOLDER_DEPTH = 2  # Enough for videos_chunked_01/data/, which unzipping by a click makes.
_HUB_FIRST = "*.parquet", "subtitle.zip"
_HUB_ARCHIVES = *(f"videos_chunked_{number:02}.zip" for number in range(1, 21)), "*.zip"


class _Row(QuestionResult):
    video_id: Label
    duration: Duration
    domain: Label
    sub_category: Label
    videoID: Label
    question: str
    options: Annotated[list[str], Field(min_length=4, max_length=4)]
    response: str = ""


def read_dataset(data: Path, select: Select = list, needs_videos: bool = True) -> Dataset:
    on_hub = hub.is_hub_name(data)
    folder = hub.fetch(data, _HUB_FIRST) if on_hub else data
    if not folder.is_dir():
        raise TelecineError(f"{folder} is not a folder, a file of questions or a name on the hub")
    questions, names = _read_table(_find_table(folder))
    videos = by_video(select(questions))
    wanted = [names[video_id] for video_id in videos] if needs_videos else []
    # Archives hold 101 GB, so they are fetched only until every wanted video is here.
    archives = list(_HUB_ARCHIVES if on_hub else ())
    while True:
        clips, subtitles = _find_files(folder)
        missing = [f"{name}.mp4" for name in wanted if name not in clips]
        if not (missing and archives):
            break
        hub.fetch(data, [archives.pop(0)], revision=folder.name)
    check_found(data, missing, len(videos))
    entries = []
    for video_id, asked in videos.items():
        file, size = clips.get(names[video_id], (None, 0))
        entries.append(Entry(video_id, asked, file, size, subtitles.get(names[video_id])))
    return Dataset(TITLE, f"{data}@{folder.name}" if on_hub else str(data.resolve()), entries)


def _read_table(table: Path) -> tuple[list[Question], dict[str, str]]:
    """The questions, and by video id the name of its files."""
    videos: dict[str, VideoResults] = {}
    names: dict[str, str] = {}
    for row in read_rows(table, _Row, keep_empty=True):
        fields = row.model_copy(update={"response": ""}).model_dump()
        video = videos.setdefault(row.video_id, VideoResults(**fields, questions=[]))
        video.questions.append(QuestionResult(**fields))
        if names.setdefault(row.video_id, row.videoID) != row.videoID:
            raise TelecineError(f"{table} gives video {row.video_id} more than one videoID")
    check_questions(list(videos.values()), table)
    return [question for question, _ in from_results(videos.values())], names


def _find_files(folder: Path) -> tuple[dict[str, tuple[File, int]], dict[str, File]]:
    clips: dict[str, tuple[File, int]] = {}
    subtitles: dict[str, File] = {}
    for file, size in _files(folder):
        name = PurePosixPath(file.name)
        if name.suffix.lower() in _VIDEO_SUFFIXES:
            clips.setdefault(name.stem, (file, size))
        elif name.suffix.lower() == ".srt":
            subtitles.setdefault(name.stem, file)
    return clips, subtitles


def _find_table(folder: Path) -> Path:
    tables = sorted(folder.glob("videomme/[!.]*.parquet")) or sorted(folder.glob("[!.]*.parquet"))
    if len(tables) != 1:
        raise TelecineError(
            f"{folder} must hold one question table, videomme/test-00000-of-00001.parquet, "
            f"and has {len(tables)}"
        )
    return tables[0]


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
