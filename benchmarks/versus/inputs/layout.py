"""Writes folders in Video-MME's layout."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow
import pyarrow.parquet

from telecine.evals.tasks.video_mme.results import VideoResults


def video_path(folder: Path, name: str, suffix: str = ".mp4") -> Path:
    return _inside(folder / "data") / f"{name}{suffix}"


def subtitle_path(folder: Path, name: str) -> Path:
    return _inside(folder / "subtitle") / f"{name}.srt"


def write_table(folder: Path, videos: Mapping[str, VideoResults]) -> None:
    """Each video is under the name of its files."""
    rows = [
        {"videoID": name}
        | video.model_dump(exclude={"questions"})
        | question.model_dump(exclude={"response"})
        for name, video in videos.items()
        for question in video.questions
    ]
    table = _inside(folder / "videomme") / "test-00000-of-00001.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table)


def _inside(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
