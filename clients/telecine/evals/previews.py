"""Thumbnails of what the model saw, kept in the run so that its report needs nothing else."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from telecine._transport.router import Router
from telecine.errors import RequestError
from telecine.evals.backends.model import Model
from telecine.evals.failures import cause_of
from telecine.evals.files import digest, read_json, write_text
from telecine.evals.group import Group
from telecine.evals.images import data_url, thumbnail
from telecine.evals.progress import ProgressBar
from telecine.evals.store import Run, RunStopped
from telecine.types import Answer, Image

_FRAME_SIDE, _IMAGE_SIDE = 192, 640
_AT_ONCE = 2


class Preview(BaseModel):
    """The thumbnails of one video or image, as a run folder stores them."""

    pictures: list[str]  # Data URLs. The name is part of the stored format.
    timestamps: list[float] = []
    frames_seen: int = 0


def read_preview(run: Run, group_id: str) -> Preview | None:
    path = _path(run, group_id)
    return read_json(path, TypeAdapter(Preview), "a preview") if path.exists() else None


def discard_preview(run: Run, group_id: str) -> None:
    _path(run, group_id).unlink(missing_ok=True)


def _path(run: Run, group_id: str) -> Path:
    return run.path / "previews" / f"{digest(group_id)[:32]}.json"


async def save_previews(
    router: Router[Model], groups: Sequence[Group], run: Run, frames: int
) -> None:
    """Saves the previews that the run lacks. It follows the questions, so as not to slow them."""
    # Latest first, since a server that has dropped uploads still has those.
    order = {
        record.group: n
        for n, record in enumerate(run.history)
        if record.answer and run.latest[record.id] is record
    }
    wanted = (g for g in groups if g.shown and g.id in order and not _path(run, g.id).exists())
    waiting = sorted(wanted, key=lambda group: -order[group.id])
    if not (frames and waiting):
        return
    (run.path / "previews").mkdir(exist_ok=True)
    errors = []

    async def save(group: Group, replica: str, model: Model) -> None:
        try:
            preview = await make_preview(model, group, run.history[order[group.id]].answer, frames)
            write_text(_path(run, group.id), preview.model_dump_json())
        except (Exception, asyncio.CancelledError) as error:
            errors.append(cause_of(error))
        progress.advance()

    with ProgressBar(0, len(waiting), "previews") as progress:
        try:
            await router.run(waiting, save, _AT_ONCE, work_stealing=False)
        except (RequestError, RunStopped) as error:
            errors.append(str(error))
    if errors:
        print(f"The report will lack some pictures: {errors[0]}", file=sys.stderr)


async def make_preview(model: Model, group: Group, answer: Answer | None, frames: int) -> Preview:
    assert group.shown
    if isinstance(group.shown, Image):
        jpeg = await asyncio.to_thread(thumbnail, group.shown.source, _IMAGE_SIDE)
        return Preview(pictures=[data_url(jpeg)])
    plan = answer.receipt.media[0].plan if answer else None
    assert plan
    seen = len(plan.frame_indices)
    count = min(frames, seen)
    picked = [step * (seen - 1) // max(count - 1, 1) for step in range(count)]
    indices = [plan.frame_indices[n] for n in picked]
    return Preview(
        pictures=list(map(data_url, await model.preview(group.shown.source, indices, _FRAME_SIDE))),
        timestamps=[plan.timestamps[n] for n in picked],
        frames_seen=seen,
    )
