"""A benchmark's questions, gathered by the video or image that they are about."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from telecine.evals.backends.model import Model
from telecine.evals.files import File
from telecine.types import Image, Query, Source, Video

# The texts and files of the data that a query is made from, under names such as "video".
# None is an input that cannot be had for now, which is no reason to doubt an earlier answer.
Inputs = Mapping[str, Sequence[str | File] | None]


@dataclass(frozen=True)
class Item:
    """One question, whose query is built when a replica is about to answer it."""

    id: str
    # May ask the model for a frame plan. A TelecineError fails this item alone.
    make_query: Callable[[Model], Awaitable[Query]]
    # The question is asked again when one of these changes.
    inputs: Inputs = field(default_factory=dict)
    needs_server: bool = False  # Building its query takes more than a frame plan.

    @classmethod
    def asking(
        cls, item_id: str, build: Callable[[], Query], inputs: Inputs | None = None
    ) -> "Item":
        """Makes an item whose query needs nothing from the model."""

        async def make_query(model: Model) -> Query:
            return build()

        return cls(item_id, make_query, inputs or {})

    @property
    def files(self) -> list[File]:
        parts = (part for parts in self.inputs.values() for part in parts or ())
        return [part for part in parts if not isinstance(part, str)]

    @property
    def texts(self) -> Inputs:
        """The inputs that hold no file."""
        return {
            name: parts
            for name, parts in self.inputs.items()
            if parts and all(isinstance(part, str) for part in parts)
        }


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
