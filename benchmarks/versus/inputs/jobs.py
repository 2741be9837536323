"""Gives a case its files."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.versus.cases import Case
from benchmarks.versus.inputs.copies import copy_images, copy_videos
from benchmarks.versus.work import Job
from telecine.evals.multiple_choice.questions import Entry


@dataclass(frozen=True)
class Inputs:
    videos: Sequence[Entry]
    images: Sequence[Path]

    @contextmanager
    def job(self, case: Case, stamp: str, workspace: Path) -> Iterator[Job]:
        """The case's work, on copies that only jobs with the same stamp have in common."""
        with tempfile.TemporaryDirectory(dir=workspace) as name:
            folder = Path(name)
            if case.frames:
                items = copy_videos(self.videos, folder, stamp)
            else:
                items = copy_images(self.images, folder, stamp)
            yield Job(stamp, folder, items, case.frames, case.max_tokens)
