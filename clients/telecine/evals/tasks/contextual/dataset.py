"""ConTextual's tables: the validation set, which has references, and the test set."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter

from telecine.errors import TelecineError
from telecine.evals import hub
from telecine.evals.files import abbreviate, read_json, write_json
from telecine.evals.rows import Label, check_unique, read_rows
from telecine.evals.store import Run

NATURAL_SCENES = "Misc. Natural Scenes"
CATEGORIES = (
    *("time", "shopping", "navigation-transportation", "abstract"),
    *("app", "web", "infographics", NATURAL_SCENES),
)
_SPELLINGS = {name.casefold(): name for name in CATEGORIES}
_SPELLINGS |= {"stvqa": NATURAL_SCENES, "estvqa": NATURAL_SCENES}
_TABLE_SUFFIXES = ".csv", ".tsv", ".parquet", ".jsonl"


class Instruction(BaseModel):
    """One item: an image, and an instruction about it."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    image_url: str  # Also the item's key.
    instruction: str
    category: Annotated[Label, AfterValidator(lambda name: _SPELLINGS.get(name.casefold(), name))]
    response: str = ""  # The reference.


class Source(NamedTuple):
    """A table of items, and where it came from."""

    origin: str
    instructions: list[Instruction]
    images: Path | None  # The folder beside the table, if there is one.


class Saved(Instruction):
    """A row of a run's items.json, from which the run can be judged without its table."""

    image: Path | None


_SAVED = TypeAdapter(list[Saved])


def read_source(data: Path) -> Source:
    table, origin = data, str(data.resolve())
    if hub.is_hub_name(data):
        folder = hub.fetch(data, [f"*{suffix}" for suffix in _TABLE_SUFFIXES])
        table, origin = _only_table(data, list(folder.rglob("[!.]*"))), f"{data}@{folder.name}"
    elif data.is_dir():
        table = _only_table(data, list(data.glob("[!.]*")) + list(data.glob("data/[!.]*")))
    instructions = read_rows(table, Instruction)
    check_unique(table, "the image_url", [each.image_url for each in instructions])
    images = (data if data.is_dir() else table.parent) / "images"
    return Source(origin, instructions, images if images.is_dir() else None)


def _only_table(data: Path, files: list[Path]) -> Path:
    tables = sorted(file for file in files if file.suffix.lower() in _TABLE_SUFFIXES)
    if len(tables) != 1:
        found = abbreviate([table.name for table in tables]) or "no .csv or .parquet file"
        raise TelecineError(f"{data} has {found}: name the one table to use")
    return tables[0]


def category_rank(instruction: Instruction) -> int:
    """Sorts the eight categories in the paper's order, and any other last."""
    return (*CATEGORIES, instruction.category).index(instruction.category)


def save_items(run: Run, items: list[Saved]) -> None:
    write_json(run.path / "items.json", _SAVED.dump_python(items, mode="json"))


def saved_items(run: Run) -> list[Saved]:
    return read_json(run.finished_file("items.json"), _SAVED, "a run's list of items")
