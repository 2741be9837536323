"""Copies that show the same pictures and have other bytes, so that no cache knows them."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePath

from benchmarks.versus.inputs.layout import subtitle_path, video_path, write_table
from benchmarks.versus.inputs.own_images import INSTRUCTION
from benchmarks.versus.work import Item
from telecine.evals.multiple_choice.prompt import prompt_text
from telecine.evals.multiple_choice.questions import Entry, File
from telecine.evals.tasks.video_mme.results import to_results
from tests.support.questions import skipped_box


def copy_videos(entries: Sequence[Entry], folder: Path, stamp: str) -> list[Item]:
    """Leaves the folder in Video-MME's layout. The same stamp gives the same bytes."""
    items = []
    for entry in entries:
        assert entry.file
        name = entry.video_id
        copy = video_path(folder, name, PurePath(entry.file.name).suffix)
        _copy(entry.file, copy, stamp)
        if entry.subtitles:
            subtitle_path(folder, name).write_bytes(entry.subtitles.read_bytes())
        items.append(Item(copy, [prompt_text(question) for question in entry.questions]))
    videos = to_results([question for entry in entries for question in entry.questions])
    write_table(folder, {video.video_id: video for video in videos})
    return items


def copy_images(images: Sequence[Path], folder: Path, stamp: str) -> list[Item]:
    for image in images:
        _copy(image, folder / image.name, stamp)
    return [Item(folder / image.name, [INSTRUCTION]) for image in images]


def _copy(source: File, target: Path, stamp: str) -> None:
    with source.open("rb") as original, target.open("wb") as copy:
        shutil.copyfileobj(original, copy)
        copy.write(skipped_box(stamp.encode("ascii")))
        copy.flush()
        os.fsync(copy.fileno())  # Or the disk would still be writing while a system is timed.
