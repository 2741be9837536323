"""Options, each declared once as a field of a frozen dataclass.

The field is the Python argument. Its `Flag` annotation makes it a command-line option (see
cli/flags.py), and `record` gives the settings that a run stores. This module holds the two
annotations, and the options that `ask`, `frames` and the benchmarks share.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from telecine.errors import TelecineError
from telecine.types import Source, Video


class Flag:
    """The annotation that makes a field a command-line option.

    `name` is the flag without its dashes, if that is not the field's name. `parse(flag, given)`
    turns what was typed, which has the type `given_as`, into the field's value. `record=False`
    keeps the field out of a run's settings. The other keywords are those of `typer.Option`.
    """

    def __init__(
        self,
        help: str | None = None,
        *,
        name: str | None = None,
        heading: str | None = None,
        parse: Callable[[str, Any], Any] | None = None,
        given_as: Any = None,
        record: bool = True,
        **settings: Any,
    ) -> None:
        self.name, self.heading, self.record = name, heading, record
        self.parse, self.given_as = parse, given_as
        self.settings = {"help": help, **settings}


@dataclass(frozen=True)
class Flags:
    """The annotation for a field or a command's parameter that is a whole model of options."""

    heading: str | None = None  # In the help, for the flags that name none themselves.
    prefix: str = ""  # Such as "judge-", which makes --model into --judge-model.
    omit: Sequence[str] = ()  # Fields that get no flag here, and keep their defaults.
    check_only: Sequence[str] | None = None  # If given, other fields' ranges are not checked.
    record: bool = True


def declared(model: Any) -> Iterator[tuple[str, Any, Flag | Flags]]:
    """The name, type and annotation of each field of a model."""
    for each in fields(model):
        assert get_origin(each.type) is Annotated, f"{each.name} needs a Flag or Flags"
        kind, annotation = get_args(each.type)
        yield each.name, kind, annotation


def record(options: Any) -> dict[str, Any]:
    """The options that a run stores, with nested models flattened, as they read back from JSON."""
    settings = {}
    for name, _, annotation in declared(options):
        if not annotation.record:
            continue
        value = getattr(options, name)
        if isinstance(annotation, Flags):
            settings.update(record(value))
        else:
            settings[name] = json.loads(json.dumps(value))
    return settings


def named_values(flag: str, pairs: Sequence[str] | None) -> dict[str, Any]:
    """Parses NAME=VALUE texts. A value is JSON if it reads as JSON, and otherwise text."""
    values = {}
    for pair in pairs or []:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise TelecineError(f"{flag} takes NAME=VALUE, not {pair!r}")
        try:
            values[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            values[name] = text
    return values


def cache_folder(given: Path | None = None) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (given or user_cache / "telecine").absolute()


def _seconds(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(float(time) for time in text.split(","))
    except ValueError as error:
        raise TelecineError(f"{flag} takes seconds such as 1.5,20, not {text!r}") from error


@dataclass(frozen=True, kw_only=True)
class FrameOptions:
    """Which frames of a video to take. The fields are those of `Video`."""

    frames: Annotated[int | None, Flag("How many frames; with --fps, at most.", min=1)] = None
    fps: Annotated[float | None, Flag("Frames a second.")] = None
    rule: Annotated[Literal["even", "video-mme"], Flag("How --frames spreads them.")] = "even"
    times: Annotated[
        Sequence[float],
        Flag("The frames at these seconds.", metavar="1.5,20", parse=_seconds, given_as=str),
    ] = ()
    start: Annotated[float, Flag("Take no frame before this.", metavar="SECONDS")] = 0.0
    end: Annotated[float | None, Flag("Take no frame from this on.", metavar="SECONDS")] = None
    max_pixels: Annotated[int | None, Flag("Shrink each frame to this many.", min=1)] = None
    keyframes: Annotated[bool, Flag("Take the nearest keyframes: faster, and not exact.")] = False
    square_pixels: Annotated[bool, Flag("Correct non-square pixels.")] = False

    def video(self, source: Source) -> Video:
        return Video(source, **vars(self))


@dataclass(frozen=True)
class GenerationOptions:
    """How an answer is generated. The fields are those of `Query`.

    A new field becomes a flag of `ask` and of every benchmark, and a setting of every run. An
    older run reads as having had its default, so that must leave answers as they were.
    """

    max_tokens: Annotated[
        int | None,
        Flag("The longest answer.", min=1, show_default="256, or 8192 if the model thinks"),
    ] = None
    temperature: Annotated[float, Flag("0 takes the likeliest token.", min=0, max=2)] = 0.0
    top_k: Annotated[int, Flag("Sample among this many tokens; 0 is all.", min=0)] = 0
    top_p: Annotated[float, Flag("Sample within this much probability.", min=0, max=1)] = 1.0
    min_p: Annotated[float, Flag("Drop tokens under this share of the best.", min=0, max=1)] = 0.0
    presence_penalty: Annotated[float, Flag("On tokens in the answer.", min=-2, max=2)] = 0.0
    repetition_penalty: Annotated[
        float, Flag("On tokens in the prompt or the answer.", min=0.1, max=10)
    ] = 1.0
    seed: Annotated[int | None, Flag("Makes sampling repeatable.")] = None
    stop: Annotated[Sequence[str], Flag("End before this. Repeatable.", metavar="TEXT")] = ()
    thinking: Annotated[
        bool | None, Flag("Think first.", show_default="the chat template's choice")
    ] = None
    template_options: Annotated[
        Mapping[str, str | float | bool],
        Flag(
            "A variable of the chat template. Repeatable.",
            name="template-option",
            metavar="NAME=VALUE",
            parse=named_values,
            given_as=list[str],
        ),
    ] = field(default_factory=dict)
