"""How a benchmark's answers are generated."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from telecine.evals.files import digest
from telecine.types import Message, Query


@dataclass(frozen=True)
class Generation:
    """The fields of a Query by the same names."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop: Sequence[str] = ()
    thinking: bool = False
    template_options: Mapping[str, str | float | bool] = field(default_factory=dict)

    def query(
        self, item_id: str, messages: Sequence[Message], choices: Sequence[str] = ()
    ) -> Query:
        if choices:
            return Query(
                messages, choices=choices, thinking=False, template_options=self.template_options
            )
        # With one seed for all, every question would draw the same random numbers.
        seed = int(digest(self.seed, item_id)[:7], 16) if self.temperature else None
        return replace(Query(messages, **asdict(self)), seed=seed)
