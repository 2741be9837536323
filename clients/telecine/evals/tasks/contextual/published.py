"""The leaderboard's scores, each shown only beside a run of the very same items."""

from collections.abc import Iterable, Iterator, Sequence

from blake3 import blake3

from telecine.evals.scoring import Cell, Table
from telecine.evals.stats import Estimate
from telecine.evals.tasks.contextual.dataset import Instruction

# By a hash of the set's sorted URLs. The scores are from github.com/rohan598/ConTextual.
_SETS = {
    "30493d009a603bcbfde418fe8140c299bc76b196261da1799285ab80145b0253": "validation",
    "572ceee8156b9164e9e43da87a7a38058754ad3f19a994f4f5bdefaf2351a150": "test",
}
_SCORES = {
    "validation": {
        "Human": 72.0,
        "GPT-4V": 53.0,
        "Gemini-Pro-Vision": 37.8,
        "GPT-4 with layout OCR and caption": 23.0,
        "ShareGPT4V-7B": 17.0,
        "LLaVA-1.5-13B": 16.0,
    },
    "test": {
        "Human": 69.6,
        "GPT-4o": 62.8,
        "GPT-4V": 47.4,
        "Gemini-Pro-Vision": 40.2,
        "LLaVA-Next-34B": 36.8,
        "ShareGPT4V-7B": 22.6,
        "GPT-4 with layout OCR and caption": 22.2,
        "LLaVA-1.5-13B": 20.8,
        "GPT-4 with layout OCR": 18.2,
        "GPT-4 with OCR": 15.9,
    },
}


def _set_name(urls: Iterable[str]) -> str | None:
    return _SETS.get(blake3("\n".join(sorted(urls)).encode()).hexdigest())


def published(items: Sequence[Instruction], acceptance: Estimate | None) -> Iterator[Table]:
    scored = [item for item in items if item.response] or items
    if name := _set_name(item.image_url for item in scored):
        rows: list[list[Cell]] = [["This run", acceptance]] if acceptance else []
        for model, score in _SCORES[name].items():
            rows.append([model, Estimate(score / 100, None, None, len(scored))])
        caption = (
            f"On the {len(scored)} {name} items, judged by GPT-4. Another judge scores otherwise."
        )
        yield Table(f"Published {name} scores", ["", "acceptance"], rows, caption, "bars")
