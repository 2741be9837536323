"""How a benchmark's answers are generated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from telecine.evals.files import digest
from telecine.options import Flag, GenerationOptions
from telecine.types import Message, Query

_THINKING_TOKENS = 8192


@dataclass(frozen=True)
class Generation(GenerationOptions):
    """The generation options, with nothing left to the server, so that a run can be repeated."""

    max_tokens: Annotated[
        int | None, Flag("The longest answer.", min=1, show_default="the benchmark's")
    ] = None
    seed: Annotated[int, Flag("For every random choice.")] = 0
    thinking: Annotated[
        bool, Flag(f"Think first, in up to {_THINKING_TOKENS} tokens by default.")
    ] = False

    def with_default_length(self, max_tokens: int) -> Self:
        """Fills in `max_tokens`, if it was not given, from the benchmark's length of an answer."""
        default = _THINKING_TOKENS if self.thinking else max_tokens
        return replace(self, max_tokens=self.max_tokens or default)

    def seeded_by(self, item_id: str) -> list[str]:
        """The item's id if it decides the answer, as it does by its seed when sampling."""
        return [item_id] if self.temperature else []

    def query(
        self, item_id: str, messages: Sequence[Message], choices: Sequence[str] = ()
    ) -> Query:
        if choices:
            return Query(
                messages, choices=choices, thinking=False, template_options=self.template_options
            )
        # With one seed for all, every question would draw the same random numbers.
        seed = int(digest(self.seed, item_id)[:7], 16) if self.temperature else None
        return replace(Query(messages, **vars(self)), seed=seed)
