"""What `telecine score video-mme` prints."""

from rich.table import Table
from rich.text import Text

from telecine.evals.counts import Count
from telecine.evals.display import plain, table
from telecine.evals.report.cells import format_value
from telecine.evals.tasks.video_mme.scoring import BREAKDOWNS, EXPLANATION, Scores

_NOTE = f"In percent, as strict/official, each above its 95% interval. {EXPLANATION}"


def by_duration_table(title: str, scores: Scores) -> Table:
    strict, official = scores.strict, scores.official
    columns = {"all": (strict.everything, official.everything)}
    columns |= {name: (tally, official.within[name]) for name, tally in strict.within.items()}
    result, pairs = table(title, "", *columns, caption=_NOTE), columns.values()
    result.add_row("Overall", *(_pair(s.overall, o.overall) for s, o in pairs), style="bold")
    counts = [(s.overall.as_json(), o.overall.as_json()) for s, o in pairs]
    result.add_row("Answered", *(f"{s['answered']} / {o['answered']}" for s, o in counts))
    result.add_row("Questions", *(str(s["total"]) for s, _ in counts))
    for by in BREAKDOWNS:
        result.add_section()
        result.add_row(by.replace("_", " ").capitalize(), style="bold")
        for label in strict.everything.breakdowns[by]:
            cells = (
                _pair(s.breakdowns[by].get(label), o.breakdowns[by].get(label)) for s, o in pairs
            )
            result.add_row(plain(f"  {label}"), *cells)
    return result


def _pair(strict: Count | None, official: Count | None) -> Text:
    if not (strict and official):
        return Text()
    both = strict.of_all, official.of_answered
    spans = (
        f"{100 * (each.low or 0):.0f}-{100 * (each.high or 0):.0f}" if each else "-"
        for each in both
    )
    figures = "/".join(format_value(each) if each else "-" for each in both)
    return Text.assemble(figures, "\n", ("/".join(spans), "dim"))
