"""Video-MME's accuracy, as tables for a terminal."""

from collections.abc import Mapping

from rich.table import Table

from telecine.evals.display import plain, table
from telecine.evals.video_mme.scoring import BREAKDOWNS, Cell, Scores, Tally

NOTE = (
    "Accuracy in percent, as strict / official. Strict counts an unanswered question as wrong; "
    "official leaves it out, and takes the first A to D even inside a word."
)


def accuracy_table(title: str, columns: Mapping[str, tuple[Tally, Tally]]) -> Table:
    """Each column is a strict tally with its official one."""
    result = table(title, "", *columns, caption=NOTE)
    pairs = columns.values()
    result.add_row("Overall", *(_pair(s.overall, o.overall) for s, o in pairs), style="bold")
    result.add_row("Answered", *(f"{s.overall.answered} / {o.overall.answered}" for s, o in pairs))
    result.add_row("Questions", *(str(strict.overall.total) for strict, _ in pairs))
    for by in BREAKDOWNS:
        result.add_section()
        result.add_row(by.replace("_", " ").capitalize(), style="bold")
        for label in dict.fromkeys(label for strict, _ in pairs for label in strict.breakdowns[by]):
            cells = (
                _pair(s.breakdowns[by].get(label), o.breakdowns[by].get(label)) for s, o in pairs
            )
            result.add_row(plain(f"  {label}"), *cells)
    return result


def by_duration_table(title: str, scores: Scores) -> Table:
    strict, official = scores.strict, scores.official
    columns = {name: (tally, official.within[name]) for name, tally in strict.within.items()}
    return accuracy_table(title, {"all": (strict.everything, official.everything), **columns})


def _pair(strict: Cell | None, official: Cell | None) -> str:
    if not (strict and official):
        return ""
    return (
        f"{_percent(strict.correct, strict.total)}/{_percent(official.correct, official.answered)}"
    )


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / whole:.1f}" if whole else "-"
