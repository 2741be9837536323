"""Reads a table as people save it: CSV with any usual separator, JSON Lines, JSON or Parquet."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from telecine.errors import TelecineError
from telecine.evals.files import describe_invalid, read_text


def one_line(text: str) -> str:
    return " ".join(text.split())


Label = Annotated[str, AfterValidator(one_line)]
_RawRow = tuple[str, Mapping[str, Any]]  # Its place, such as "line 3", and its cells by column.

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


def read_rows[Row: BaseModel](path: Path, model: type[Row], keep_empty: bool = False) -> list[Row]:
    """A column is matched to a field whatever its case and spacing. Empty cells are left out."""
    names = {_key(name): name for name in model.model_fields}
    needed = [name for name, field in model.model_fields.items() if field.is_required()]
    match path.suffix.lower():
        case ".parquet":
            raw_rows = list(_parquet(path))
        case ".json" | ".jsonl" | ".ndjson":
            raw_rows = list(_json(path))
        case ".xlsx" | ".xls" | ".ods" | ".numbers":
            raise TelecineError(f"{path} is a spreadsheet: save it as CSV in UTF-8")
        case _:
            raw_rows = list(_delimited(path, needed))
    if not raw_rows:
        raise TelecineError(f"{path} has no rows")
    _check_columns(path, [column for _, cells in raw_rows for column in cells], needed)
    rows = []
    for place, cells in raw_rows:
        known = {names[_key(c)]: value for c, value in cells.items() if _key(c) in names}
        if not keep_empty:
            known = {name: value for name, value in known.items() if _is_filled(value)}
        try:
            rows.append(model.model_validate(known))
        except ValidationError as error:
            fault = describe_invalid(error, "").removeprefix(", ")
            raise TelecineError(f"{path}, {place}: {fault}") from error
    return rows


def check_unique(path: Path, what: str, keys: Sequence[str]) -> None:
    for key, times in Counter(keys).most_common(1):
        if times > 1:
            raise TelecineError(f"{path} has {what} {key} {times} times")


def _key(column: str) -> str:
    if column.strip() == "videoID":  # Video-MME has both video_id and videoID.
        return "videoID"
    return re.sub(r"[\W_]", "", column.casefold())


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _check_columns(path: Path, columns: Sequence[str], needed: Sequence[str]) -> None:
    present = {_key(column) for column in set(columns)}
    if missing := [name for name in needed if _key(name) not in present]:
        raise TelecineError(f"{path} has no column {', '.join(missing)}")


def _parquet(path: Path) -> Iterator[_RawRow]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise TelecineError(f"{path} is not a readable Parquet file: {error}") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json(path: Path) -> Iterator[_RawRow]:
    """Reads objects that follow one another, or are in an array."""
    text, decoder, at, count = read_text(path), json.JSONDecoder(), 0, 0
    while start := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise TelecineError(f"{path}, line {error.lineno} is not JSON: {error.msg}") from error
        for row in value if isinstance(value, list) else [value]:
            count += 1
            if not isinstance(row, dict):
                raise TelecineError(f"{path}, row {count} is not a JSON object")
            yield f"row {count}", row


def _delimited(path: Path, needed: Sequence[str]) -> Iterator[_RawRow]:
    text, wanted = read_text(path), {_key(name) for name in needed}

    def records(separator: str, strict: bool) -> Any:
        return csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
        )

    try:
        # The header is the row that names the most of the needed columns, under some separator.
        candidates = [
            (separator, position, cells)
            for separator in _SEPARATORS
            for position, cells in enumerate(islice(records(separator, False), _HEADER_WITHIN_ROWS))
        ]
    except csv.Error as error:
        raise TelecineError(f"{path} is not a readable table: {error}") from error
    if not candidates:
        return
    separator, position, header = max(candidates, key=lambda c: len(wanted & set(map(_key, c[2]))))
    _check_columns(path, header, needed)
    check_unique(path, "the column", [key for key in map(_key, header) if key])
    reader = records(separator, True)
    try:
        for cells in islice(reader, position + 1, None):
            if any(map(_is_filled, cells[len(header) :])):
                raise csv.Error(f"more cells than the header: quote text that holds {separator!r}")
            if any(map(_is_filled, cells)) and cells != header:
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise TelecineError(f"{path}, line {reader.line_num}: {error}") from error
