"""Checks answers from before a run recorded their inputs, by what it did record."""

import zipfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import cast

from telecine.errors import TelecineError
from telecine.evals.backends.model import Model
from telecine.evals.files import File
from telecine.evals.group import Group, Item
from telecine.evals.hashes import InputHasher
from telecine.evals.previews import make_preview, read_preview
from telecine.evals.runner import prompt_text
from telecine.evals.store import Record, Run, RunStopped
from telecine.types import Answer, FramePlan, Video


class OldAnswers:
    """Compares a question with its answer's receipt and prompt, and failing those its preview."""

    def __init__(self, run: Run, hasher: InputHasher, model: Model) -> None:
        self._run, self._hasher, self._model = run, hasher, model
        self._looks_same: dict[str, bool | None] = {}  # By group. None if it has no preview.
        self.unchecked = 0  # Answers whose files were written since, with nothing to compare.

    async def changed(self, group: Group, item: Item, record: Record) -> list[str]:
        """What has changed since the answer was given."""
        assert record.answer
        kind = "video" if "video" in item.inputs else "image"
        sent = {media.media_id for media in record.answer.receipt.media} - {""}
        if not sent <= {await self._hasher.hash(file) for file in item.files}:
            return [kind]
        if record.prompt and not item.needs_server and not await _has_prompt(item, record):
            return ["prompt"]
        # An endpoint's receipt names no file.
        shown = sum(line in ("[video]", "[image]") for line in record.prompt.splitlines())
        if shown and not sent and any(self._is_newer(file, record) for file in item.files):
            if group.id not in self._looks_same:
                self._looks_same[group.id] = await self._matches_preview(group, record.answer)
            if self._looks_same[group.id] is False:
                return [kind]
            self.unchecked += shown > 1 or not self._looks_same[group.id]
        return []

    def _is_newer(self, file: File, record: Record) -> bool:
        """Whether a file was written, moved or touched after the answer's attempt began."""
        attempt = self._run.attempts.get(record.sitting)
        path = Path(str(file.root.filename)) if isinstance(file, zipfile.Path) else file
        began = datetime.fromisoformat(attempt.started).timestamp() if attempt else 0
        return path.stat().st_ctime >= began

    async def _matches_preview(self, group: Group, answer: Answer) -> bool | None:
        if not (saved := read_preview(self._run, group.id)):
            return None
        try:
            if isinstance(group.shown, Video):
                plans = [await model.plan(group.shown) for model in (self._model, _replay(answer))]
                if plans[0].frame_count != plans[1].frame_count:
                    return False
            now = await make_preview(self._model, group, answer, len(saved.pictures))
        except RunStopped:
            raise
        except TelecineError:
            return False
        return now.pictures == saved.pictures


async def _has_prompt(item: Item, record: Record) -> bool:
    assert record.answer
    with suppress(TelecineError):
        return prompt_text(await item.make_query(_replay(record.answer))) == record.prompt
    return False


def _replay(answer: Answer) -> Model:
    """A model that only gives an answer's frame plan, so that no video is sent or decoded."""

    class Replay:
        async def plan(self, video: Video) -> FramePlan:
            return next(media.plan for media in answer.receipt.media if media.plan)

    return cast(Model, Replay())
