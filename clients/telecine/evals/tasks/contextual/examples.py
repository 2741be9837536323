"""Picks the worked examples of a few-shot prompt."""

from collections.abc import Mapping, Sequence
from itertools import islice

from telecine.errors import TelecineError
from telecine.evals.files import digest
from telecine.evals.tasks.contextual.dataset import Instruction


def pick_examples(
    item: Instruction,
    pool: Sequence[Instruction],
    image_digests: Mapping[str, str],
    count: int,
    seed: int,
) -> list[Instruction]:
    """Picks from the item's own category first, and never the item, even under another URL."""

    def gives_it_away(example: Instruction) -> bool:
        return (
            example.image_url == item.image_url
            or image_digests[example.image_url] == image_digests.get(item.image_url)
            or (example.instruction, example.response) == (item.instruction, item.response)
        )

    picked: list[Instruction] = []
    for is_own in True, False:
        # Ranking the others as well would take most of the time, and they are seldom needed.
        candidates = [e for e in pool if (e.category == item.category) == is_own]
        candidates.sort(key=lambda e: digest(seed, item.image_url, e.image_url))
        usable = (e for e in candidates if e.image_url in image_digests and not gives_it_away(e))
        picked += islice(usable, count - len(picked))
        if len(picked) == count:
            return picked
    raise TelecineError(
        f"--shots {count} needs as many other items with a reference and an image, and there "
        f"are {len(picked)}: name a table of them with --examples"
    )
