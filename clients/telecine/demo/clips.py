"""Draws short clips whose answers are known, and lays them out as Video-MME is."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import pysubs2
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from telecine_media.backends.pyav.write import write_video

_FPS, _WIDTH, _HEIGHT = 12, 640, 360
_NOTICE = "These clips and questions were made by `telecine demo`. They are not Video-MME.\n"


class Clip(NamedTuple):
    duration: str  # Video-MME's class, though every clip here lasts only seconds.
    seconds: int
    colour: str
    word: str
    name: str  # Told only by the subtitles.


CLIPS = [
    Clip("short", 4, "red", "PIANO", "Maria"),
    Clip("short", 6, "blue", "TIGER", "Kenji"),
    Clip("medium", 12, "green", "RIVER", "Oscar"),
    Clip("long", 24, "yellow", "CANDLE", "Priya"),
]
# The task type, the question, and the field of a clip that answers it.
_QUESTIONS = [
    ("Attribute Perception", "What color is the ball?", "colour"),
    ("OCR Problems", "Which word is written in the video?", "word"),
    ("Information Synopsis", "What is the narrator's name?", "name"),
]


def write_dataset(folder: Path) -> None:
    for name in "videomme", "data", "subtitle":
        (folder / name).mkdir(parents=True)
    (folder / "README.txt").write_text(_NOTICE)
    rows = []
    for number, clip in enumerate(CLIPS, 1):
        name = f"demo-{number}"
        video = folder / "data" / f"{name}.mp4"
        write_video(video, _frames(clip), _FPS, options={"g": "48", "preset": "veryfast"})
        subtitles = pysubs2.SSAFile()
        line = f"Hello, I am the narrator. My name is {clip.name}."
        subtitles.append(pysubs2.SSAEvent(start=500, end=clip.seconds * 500, text=line))
        subtitles.save(str(folder / "subtitle" / f"{name}.srt"))
        for turn, (task_type, question, field) in enumerate(_QUESTIONS):
            # Rotating the options puts the answers on every letter equally often.
            choices = [getattr(other, field) for other in CLIPS[turn:] + CLIPS[:turn]]
            rows.append(
                {
                    "video_id": f"{number:03}",
                    "duration": clip.duration,
                    "domain": "Demo, not Video-MME",
                    "sub_category": "Drawn clips",
                    "url": "",
                    "videoID": name,
                    "question_id": f"{number:03}-{turn + 1}",
                    "task_type": task_type,
                    "question": question,
                    "options": [f"{a}. {b}." for a, b in zip("ABCD", choices, strict=True)],
                    "answer": "ABCD"[choices.index(getattr(clip, field))],
                }
            )
    table = folder / "videomme" / "test-00000-of-00001.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table)


def _frames(clip: Clip) -> Iterator[NDArray[np.uint8]]:
    background = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    font = ImageFont.load_default(72)
    ImageDraw.Draw(background).text((_WIDTH / 2, 70), clip.word, "black", font, anchor="mm")
    count = clip.seconds * _FPS
    for index in range(count):
        frame = background.copy()
        x = 110 + (_WIDTH - 220) * index / count
        ImageDraw.Draw(frame).circle((x, 240), 90, clip.colour)
        yield np.asarray(frame)
