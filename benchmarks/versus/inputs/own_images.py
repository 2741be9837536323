"""Text-rich pictures like ConTextual's: price lists, at the sizes of screenshots and photos."""

import random
from itertools import cycle, islice
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

INSTRUCTION = "Read out every line of this price list, and then say at length what is best value."

_KINDS = [((1280, 720), ".png"), ((750, 1334), ".jpg"), ((1024, 768), ".jpg"), ((800, 800), ".png")]
_GOODS = "Apples Bread Cheese Coffee Eggs Flour Honey Lemons Mangoes Olives Rice Tea"
_LINES = 14


def own_images(folder: Path, count: int, seed: str) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    chance, paths = random.Random(seed), []
    for number, (size, suffix) in enumerate(islice(cycle(_KINDS), count)):
        paths.append(folder / f"{seed}-{number}{suffix}")
        _price_list(size, chance).save(paths[-1])
    return paths


def _price_list(size: tuple[int, int], chance: random.Random) -> Image.Image:
    picture, step = Image.new("RGB", size), size[1] / _LINES
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(min(size) // 24)
    for line in range(_LINES):
        paper = tuple(chance.randrange(170, 256) for _ in "RGB")
        draw.rectangle((0, line * step, size[0], (line + 1) * step), paper)
        goods, grams = chance.choice(_GOODS.split()), 50 * chance.randrange(1, 20)
        words = f"{goods}, {grams} g: ${chance.uniform(1, 30):.2f}"
        draw.text((step, (line + 0.5) * step), words, "black", font, anchor="lm")
    return picture
