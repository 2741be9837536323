"""The text in an image, for the baselines that have no vision."""

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from telecine.errors import TelecineError
from telecine.evals.files import read_json, write_json
from telecine.evals.hashes import InputHasher
from telecine.evals.images import upright
from telecine.evals.progress import ProgressBar
from telecine.evals.store import Run

_MAX_COLUMNS, _MAX_BLANK_LINES = 160, 2


class Box(NamedTuple):
    text: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


def plain_text(boxes: Sequence[Box]) -> str:
    return "/".join(box.text for box in boxes)


def laid_out(boxes: Sequence[Box]) -> str:
    """Spaces and line breaks put each piece about where it is in the image."""
    if not (boxes := [box for box in boxes if box.text]):
        return ""
    lines: list[list[Box]] = []
    for box in sorted(boxes, key=lambda box: box.middle):
        if lines and (box.middle <= lines[-1][0].bottom and box.top <= lines[-1][0].middle):
            lines[-1].append(box)
        else:
            lines.append([box])
    margin = min(box.left for box in boxes)
    character = median((box.right - box.left) / len(box.text) for box in boxes)
    character = max(character, (max(box.right for box in boxes) - margin) / _MAX_COLUMNS, 1e-6)
    height = max(median(box.bottom - box.top for box in boxes), 1e-6)
    written, above = [], None
    for line in lines:
        if above is not None:
            written += [""] * min(int((line[0].top - above) / height), _MAX_BLANK_LINES)
        text = ""
        for box in sorted(line, key=lambda box: box.left):
            column = round((box.left - margin) / character)
            text = text.ljust(max(column, len(text) + 1) if text else column) + box.text
        written.append(text)
        above = max(box.bottom for box in line)
    return "\n".join(written)


def engine_name() -> str:
    try:
        return f"RapidOCR {version('rapidocr')}, ONNX Runtime {version('onnxruntime')}"
    except ModuleNotFoundError as error:
        raise TelecineError("--baseline needs telecine's ocr extra") from error


async def read_all(
    images: Mapping[str, Path], run: Run, hasher: InputHasher
) -> dict[str, list[Box] | str]:
    """By URL, the boxes or why there are none. Each image is read once, and kept in the run."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or ONNX Runtime reports its use.
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    folder = run.path / "ocr"
    folder.mkdir(exist_ok=True)
    found: dict[str, list[Box] | str] = {}
    with ProgressBar(0, len(images), "OCR") as progress:
        for url, image in images.items():
            try:
                saved = folder / f"{await hasher.hash(image)}.json"
                if not saved.exists():
                    write_json(saved, _boxes(engine, image))
                found[url] = read_json(saved, TypeAdapter(list[Box]), "an image's text")
            except TelecineError as error:
                found[url] = str(error)
            progress.advance()
    return found


def _boxes(engine: Any, image: Path) -> list[Box]:
    picture = upright(image)
    try:
        result = engine(picture)
    except Exception as error:  # RapidOCR's errors have no common class.
        raise TelecineError(f"OCR failed on {image}: {error!r}") from error
    return [
        Box(text, *corners.min(axis=0).tolist(), *corners.max(axis=0).tolist())
        for text, corners in zip(
            result.txts or (), result.boxes if result.txts else (), strict=True
        )
    ]
