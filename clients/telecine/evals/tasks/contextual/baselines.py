"""What a text-only model is told in place of an image."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from telecine.errors import TelecineError
from telecine.evals.backends.connection import Connection
from telecine.evals.changes import Changes
from telecine.evals.generation import Generation
from telecine.evals.group import Group, Item
from telecine.evals.store import Run, RunFolder
from telecine.evals.tasks.contextual import ocr
from telecine.evals.templates import fill
from telecine.types import Image, Message

PLAIN, LAYOUT, CAPTIONED = "ocr", "layout-ocr", "layout-ocr-caption"
_TASK = "Use this to respond to the instruction about the image.\nInstruction: {instruction}"
_LAID_OUT = "OCR found this text in it, set out with spaces and lines as it is there:\n{text}\n\n"
_OPENING = "You cannot see the image. "
TEMPLATES = {
    PLAIN: _OPENING + "OCR found this text in it, with a / between pieces:\n{text}\n\n" + _TASK,
    LAYOUT: _OPENING + _LAID_OUT + _TASK,
    CAPTIONED: _OPENING + _LAID_OUT + "A description of it:\n{caption}\n\n" + _TASK,
}
_CAPTION_PROMPT = "Describe this image in detail: its objects, its text, and where each is."


class Baseline:
    """A baseline writes each item's prompt from the text in its image, and any caption."""

    def __init__(self, kind: str, boxes: Mapping[str, list[ocr.Box] | str], captions: Run | None):
        self._kind, self._boxes, self._captions = kind, boxes, captions

    def prompt(self, url: str, instruction: str) -> str:
        boxes = self._boxes[url]
        if isinstance(boxes, str):  # Why OCR failed.
            raise TelecineError(boxes)
        caption = ""
        if self._captions:
            if not (answer := self._captions.answer(url)):
                raise TelecineError(f"captioning failed: {self._captions.latest[url].error}")
            caption = answer.text.strip()
        text = ocr.plain_text(boxes) if self._kind == PLAIN else ocr.laid_out(boxes)
        return fill(TEMPLATES[self._kind], text=text, caption=caption, instruction=instruction)


async def caption_all(
    captioner: Connection, images: Mapping[str, Path], folder: RunFolder, max_tokens: int
) -> Run:
    """Captions the images in a nested run, which resumes and is recorded like any other."""
    generation, groups = Generation(max_tokens), []
    for url, path in images.items():
        query = partial(generation.query, url, [Message([Image(path), _CAPTION_PROMPT])])
        groups.append(Group(url, 0, [Item.asking(url, query, {"image": [path]})], Image(path)))
    settings = {"prompt": _CAPTION_PROMPT, "max_tokens": max_tokens}
    with captioner.open_run(folder.path / "captions", settings) as captions:
        await Changes(groups, captions, captioner.router).withdraw_answers()
        await captioner.run(groups, captions, "captions")
    return captions
