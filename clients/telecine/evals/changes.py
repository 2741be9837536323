"""Matches a run's answers to its data as it is now, so that only what changed is asked again."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from telecine._transport.router import Router
from telecine.errors import TelecineError
from telecine.evals.backends.model import Model
from telecine.evals.group import Group, Item
from telecine.evals.hashes import InputHasher
from telecine.evals.old_answers import OldAnswers
from telecine.evals.previews import discard_preview
from telecine.evals.store import Digests, Record, RunFolder, RunStopped


class Changes:
    """Compares the inputs of each question with those that its answer was recorded with."""

    def __init__(self, groups: Sequence[Group], folder: RunFolder, router: Router[Model]) -> None:
        self._folder, self._replicas = folder, router.replicas
        self._hasher = InputHasher(folder, router)
        self._items = [(group, item) for group in groups for item in group.items]
        self._ids = {item.id for _, item in self._items}

    async def refuse_other_data(self) -> None:
        """Stops the run if it has answers, and none is to any of these questions."""
        answered = {record.id for record in self._folder.history if record.answer}
        if answered and answered.isdisjoint(self._ids) and not await self._reusable():
            raise RunStopped(
                f"cannot resume {self._folder.path}: its answers are to other questions. "
                "Choose another --out"
            )

    async def withdraw_answers(self) -> None:
        """Withdraws each answer whose inputs have changed."""
        folder = self._folder
        answered = [(g, item) for g, item in self._items if item.inputs and folder.answer(item.id)]
        await self._hasher.hash_all(file for _, item in answered for file in item.files)
        await self._replicas.ready()
        old = OldAnswers(folder, self._hasher, next(iter(self._replicas.live.values())))
        adopted, stale = {}, []
        for group, item in answered:
            record, now = folder.latest[item.id], await self._hasher.digests(item.inputs)
            if before := folder.inputs_of(record):
                changed = [name for name in now if before.get(name, now[name]) != now[name]]
            elif len(now) < len(item.inputs):
                continue  # It can be checked once its files are back.
            elif not (changed := await old.changed(group, item, record)):
                adopted[item.id] = now
            if changed:
                stale.append((group, item, changed))
        # A preview is known to be of the right file only while an answer about that file stands.
        current = {group.id for group, item in self._items if folder.answer(item.id)}
        current -= {group.id for group, _, _ in stale}
        for group_id in {record.group for record in folder.history} - current:
            discard_preview(folder, group_id)
        for _, item, changed in stale:
            folder.withdraw(item.id, changed)
        if adopted:
            folder.adopt_inputs(adopted)
        if old.unchecked:
            print(
                f"{old.unchecked} answers are kept unchecked: their files may have changed, and an "
                "earlier telecine did not record which files it sent to the endpoint.",
                file=sys.stderr,
            )

    async def reuse_answers(self) -> None:
        """Gives a question with no answer an earlier one to the same inputs, under any id.

        A video that is renamed, a row that moves and a file that is put back then cost nothing.
        """
        for group, item, record in await self._reusable():
            inputs = self._folder.inputs_of(record)
            fields = {"id": item.id, "group": group.id, "inputs": inputs, "is_copy": True}
            self._folder.add(record.model_copy(update=fields))

    async def _reusable(self) -> list[tuple[Group, Item, Record]]:
        folder = self._folder
        spare = {
            _key(inputs): record
            for record in folder.history
            if record.answer and not (record.id in self._ids and folder.latest[record.id] is record)
            if (inputs := folder.inputs_of(record))
        }
        known = {pair for key in spare for pair in key}
        found = []
        for group, item in self._items if spare else ():
            # The texts go first, so that no file is read for a question that is plainly new.
            if not folder.answer(item.id) and known >= _key(await self._hasher.digests(item.texts)):
                with suppress(TelecineError):  # Asking will report a file that cannot be read.
                    if record := spare.get(_key(await self._hasher.digests(item.inputs))):
                        found.append((group, item, record))
        return found


def _key(digests: Digests) -> frozenset[tuple[str, str]]:
    return frozenset(digests.items())
