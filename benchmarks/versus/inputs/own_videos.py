"""Videos of Video-MME's three mean lengths, with questions whose answers are drawn on them."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pysubs2
from PIL import Image, ImageDraw, ImageFont

from benchmarks.versus.inputs.layout import subtitle_path, video_path, write_table
from benchmarks.videos import FOLDER, FPS, SECONDS, Pictures, lengthen, make_loop, scenery
from telecine.evals.files import digest
from telecine.evals.multiple_choice.questions import lettered
from telecine.evals.tasks.video_mme.results import QuestionResult, VideoResults


class Recipe(NamedTuple):
    size: tuple[int, int]
    codec: str
    keyframe_interval: int
    scene: int  # Picks the texture, and the answer to each question.


# Short, medium and long. The held-out set is for published figures: never tune on it.
SETS = {
    "tuning": [
        Recipe((1920, 1080), "libx264", 60, 0),
        Recipe((854, 480), "libvpx-vp9", 120, 1),
        Recipe((1280, 720), "libx264", 150, 2),
    ],
    "held-out": [
        Recipe((720, 1280), "libvpx-vp9", 75, 3),
        Recipe((960, 540), "libx265", 200, 4),
        Recipe((1152, 648), "libx264", 100, 5),
    ],
    "warm-up": [Recipe((320, 180), "libx264", 30, 6)],
}
_BITS_PER_PIXEL = 0.03  # 800 kb/s at 720p.
_CODEC_OPTIONS = {
    "libx264": {"preset": "veryfast", "bf": "3", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "open-gop=0:scenecut=0:log-level=error"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}
_QUESTIONS = {
    "Which word is written in the video?": "PIANO TIGER RIVER CANDLE MARKET WINTER GARDEN",
    "What color is the ball?": "red blue green yellow purple orange black",
    "Which number is written in the video?": "17 42 58 63 29 84 91",
}
_CUE_MILLISECONDS = 3000


def own_videos(name: str, lengths: Sequence[int], footage: Sequence[Path] = ()) -> Path:
    """The set's folder, whose videos are made once. They take the footage files in turn."""
    recipes, videos = SETS[name], {}
    folder = FOLDER / f"{name}-{digest(recipes, lengths, [file.name for file in footage])[:8]}"
    backgrounds = cycle(footage or [None])
    for recipe, duration, seconds in zip(recipes, SECONDS, lengths, strict=False):
        pictures = islice(_pictures(recipe, next(backgrounds)), seconds * FPS)
        loop = folder / ".loops" / f"{duration}.mp4"
        make_loop(loop, pictures, recipe.codec, _encoding(recipe))
        lengthen(loop, video_path(folder, duration), seconds)
        _subtitles(recipe, seconds).save(str(subtitle_path(folder, duration)))
        videos[duration] = VideoResults(
            video_id=duration,
            duration=duration,
            domain="Benchmark, not Video-MME",
            sub_category=name,
            questions=_questions(recipe, duration),
        )
    write_table(folder, videos)
    return folder


def _encoding(recipe: Recipe) -> dict[str, str]:
    bitrate = round(recipe.size[0] * recipe.size[1] * FPS * _BITS_PER_PIXEL)
    return _CODEC_OPTIONS[recipe.codec] | {"b": str(bitrate), "g": str(recipe.keyframe_interval)}


def _answers(scene: int) -> list[str]:
    return [words.split()[scene % len(words.split())] for words in _QUESTIONS.values()]


def _questions(recipe: Recipe, video_id: str) -> list[QuestionResult]:
    questions = []
    for turn, text in enumerate(_QUESTIONS):
        right = (recipe.scene + turn) % 4
        options = [_answers(recipe.scene + place - right)[turn] for place in range(4)]
        questions.append(
            QuestionResult(
                question_id=f"{video_id}-{turn + 1}",
                task_type="Attribute Perception",
                question=text,
                options=lettered(options),
                answer="ABCD"[right],
                response="",
            )
        )
    return questions


def _pictures(recipe: Recipe, footage: Path | None) -> Pictures:
    word, colour, number = _answers(recipe.scene)
    (width, height), unit = recipe.size, min(recipe.size) // 8
    caption = Image.new("RGB", (7 * unit, 3 * unit // 2), "white")
    middle, font = (caption.width / 2, caption.height / 2), ImageFont.load_default(unit)
    ImageDraw.Draw(caption).text(middle, f"{word} {number}", "black", font, anchor="mm")
    for frame, background in enumerate(scenery(footage, recipe.size, recipe.scene)):
        picture = Image.fromarray(background)
        picture.paste(caption, (unit // 2, unit // 2))
        centre = width * (0.5 + 0.25 * np.sin(frame / 50)), height - 2 * unit
        ImageDraw.Draw(picture).circle(centre, 1.5 * unit, colour, "white", unit // 8)
        yield np.asarray(picture)


def _subtitles(recipe: Recipe, seconds: int) -> pysubs2.SSAFile:
    """Unbroken speech, so that every frame brings a line."""
    subtitles, colour = pysubs2.SSAFile(), _answers(recipe.scene)[1]
    for number, start in enumerate(range(0, seconds * 1000, _CUE_MILLISECONDS), 1):
        line = f"in part {number} the {colour} ball rolls on"
        subtitles.append(pysubs2.SSAEvent(start=start, end=start + _CUE_MILLISECONDS, text=line))
    return subtitles
