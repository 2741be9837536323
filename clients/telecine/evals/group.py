"""A benchmark's questions, gathered by the video or image that they are about."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from telecine.evals.backends.model import Model
from telecine.types import Image, Query, Source, Video


@dataclass(frozen=True)
class Item:
    """One question, whose query is built when a replica is about to answer it."""

    id: str
    # May ask the model for a frame plan. A TelecineError fails this item alone.
    make_query: Callable[[Model], Awaitable[Query]]

    @classmethod
    def asking(cls, item_id: str, build: Callable[[], Query]) -> "Item":
        """Makes an item whose query needs nothing from the model."""

        async def make_query(model: Model) -> Query:
            return build()

        return cls(item_id, make_query)


@dataclass(frozen=True)
class Group:
    """The questions on one video or image. They go together, to share its encode and prefill."""

    id: str
    size_bytes: int
    items: Sequence[Item]
    shown: Image | Video | None = None  # What the report shows beside them.

    @property
    def source(self) -> Source | None:
        """The file that decides which replica gets the group."""
        return self.shown.source if self.shown else None
