"""The tally behind each figure that `telecine score` gives."""

from dataclasses import dataclass, field

from telecine.evals.stats import Estimate, proportion


@dataclass
class Count:
    # Each question's video or image, and whether it was right. None is unanswered.
    marks: list[tuple[str, bool | None]] = field(default_factory=list)

    def add(self, group: str, is_correct: bool | None) -> None:
        self.marks.append((group, is_correct))

    def as_json(self) -> dict[str, int]:
        marks = [mark for _, mark in self.marks]
        total = len(marks)
        return {"correct": marks.count(True), "answered": total - marks.count(None), "total": total}

    @property
    def of_all(self) -> Estimate | None:
        return proportion((group, bool(mark)) for group, mark in self.marks)

    @property
    def of_answered(self) -> Estimate | None:
        return proportion((group, mark) for group, mark in self.marks if mark is not None)
