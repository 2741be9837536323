"""Draws text-rich pictures whose answers are known, and lays them out as ConTextual is."""

import csv
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_WIDTH, _HEIGHT = 1024, 256  # Wide, so that a model that cuts an image into tiles needs few.
_NOTICE = "These pictures and items were made by `telecine demo`. They are not ConTextual.\n"


class Sign(NamedTuple):
    category: str
    panels: dict[str, str]  # The words on each colour.
    instruction: str
    reference: str


SIGNS = [
    Sign(
        "shopping",
        {"green": "Apples $3", "orange": "Mangoes $7"},
        "What is the price of the mangoes?",
        "The price of the mangoes is $7.",
    ),
    Sign(
        "navigation-transportation",
        {"blue": "Gate 12", "red": "Exit"},
        "Which word is on the red sign?",
        "The word on the red sign is Exit.",
    ),
]


def write_dataset(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    (folder / "README.txt").write_text(_NOTICE)
    with (folder / "items.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image_url", "instruction", "response", "category"])
        for number, sign in enumerate(SIGNS, 1):
            name = f"images/demo-{number}.png"
            _image(sign).save(folder / name)
            table.writerow([name, sign.instruction, sign.reference, sign.category])


def _image(sign: Sign) -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw, width = ImageDraw.Draw(image), _WIDTH / len(sign.panels)
    for place, (colour, words) in enumerate(sign.panels.items()):
        draw.rounded_rectangle((place * width + 20, 30, (place + 1) * width - 20, 226), 24, colour)
        middle = (place + 0.5) * width, _HEIGHT / 2
        draw.text(middle, words, "white", ImageFont.load_default(72), anchor="mm")
    return image
