"""A small table in ConTextual's layout, with a ball of each colour."""

import csv

from tests.support.evals import figures
from tests.support.media import ball

COLOURS = {"red": "time", "green": "stvqa", "blue": "estvqa", "black": "web"}
RIGHT = {"What is in red?": "A red ball.", "What is in green?": "A green ball."}


def url(colour):
    return f"http://127.0.0.1:9/balls/{colour}.png"


def write_table(folder):
    (folder / "images").mkdir(parents=True)
    with (folder / "items.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image_url", "instruction", "response", "category"])
        for colour, category in COLOURS.items():
            ball(colour, size=(320, 80)).save(folder / "images" / f"{colour}.png")
            writer.writerow([url(colour), f"What is in {colour}?", f"A {colour} ball.", category])
    return folder


def overall(run):
    return {metric: value for (_, metric, _), value in figures(run).items()}
