"""An option is declared once, and gives a flag, a Python argument and a run's setting."""

import json
from dataclasses import dataclass, fields
from typing import Annotated

import pytest

from telecine import Query, Video
from telecine.evals.registry import BENCHMARKS, benchmark_class, default_settings
from telecine.evals.tasks.video_mme.benchmark import VideoMME
from telecine.options import Flag, FrameOptions, GenerationOptions
from tests.support.evals import endpoint, load
from tests.support.servers import assert_refused

GENERATION = {
    "max_tokens": None,
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "seed": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "stop": [],
    "thinking": False,
    "template_options": {},
}
VIDEO = {
    "durations": [],
    "domains": [],
    "task_types": [],
    "sample": None,
    "frames": None,
    "fps": None,
    "rule": "even",
    "times": [],
    "start": 0,
    "end": None,
    "max_pixels": None,
    "keyframes": False,
    "square_pixels": False,
    "subtitles": "without",
    **dict.fromkeys(["all_subtitles", "transcript", "blind", "choices", "rotations"], False),
}


@pytest.mark.parametrize(
    ("name", "released"),
    [("video-mme", VIDEO), ("contextual", {"baseline": None, "shots": 0})],
)
def test_released_settings_keep_their_names_and_defaults(name, released):
    """A run that does not record a setting reads as having had today's default."""
    assert (GENERATION | released).items() <= default_settings(name).items()


def test_the_models_match_the_public_types():
    assert FrameOptions().video("a.mp4") == Video("a.mp4")
    assert {each.name for each in fields(Video)} - vars(FrameOptions()).keys() == {"source"}
    assert Query([], **vars(GenerationOptions())) == Query([])


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_is_registered_under_its_name(name):
    assert benchmark_class(name).name == name


def test_every_generation_flag_reaches_the_model_and_the_record(cli, made, run):
    plain = {"max_tokens": 7, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1}
    plain |= {"presence_penalty": 1.5, "repetition_penalty": 1.1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in plain.items()]
    flags += ["--seed=4", "--stop=x", "--stop=y", "--thinking", "--template-option=depth=2"]
    with endpoint(lambda text: "A") as served:
        cli("eval", "video-mme", made, "--out", run, "--server", served.url, "--blind", *flags)
    others = {"seed": 4, "stop": ["x", "y"], "thinking": True, "template_options": {"depth": 2}}
    assert (plain | others).items() <= load(run, "run.json")["settings"].items()
    body = served.asked[0].body
    assert plain.items() <= body.items()
    assert body["stop"] == ["x", "y"]
    assert body["chat_template_kwargs"] == {"enable_thinking": True, "depth": 2}
    assert len({each.body["seed"] for each in served.asked}) == 12


def test_a_run_from_before_an_option_resumes_with_its_default_only(cli, made, run, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(VideoMME.options_type):
        hints: Annotated[int, Flag(max=3)] = 0

    with endpoint(lambda text: "A") as served:
        command = "eval", "video-mme", made, "--out", run, "--server", served.url, "--blind"
        cli(*command)
        monkeypatch.setattr(VideoMME, "options_type", Later)
        cli(*command, "--videos-at-once", 1)
        assert_refused(cli(*command, "--hints", 2, ok=False), "hints was 0, and is now 2")
        assert_refused(cli(*command, "--hints", 4, ok=False), "--hints")
    assert len(served.asked) == 12
    assert "hints" not in json.dumps(load(run, "run.json"))


def test_a_benchmark_checks_ranges_and_ask_leaves_them_to_the_server(cli, made, run, tmp_path):
    refused = cli("eval", "video-mme", made, "--out", run, "--temperature", 3, ok=False)
    assert_refused(refused, "--temperature")
    ask = "ask", made / "data/demo-1.mp4", "?", "--server", f"unix:{tmp_path / 'absent'}"
    assert_refused(cli(*ask, "--temperature", 3, "--no-thinking", ok=False), "is unavailable")
    assert_refused(cli(*ask, "--max-tokens", 0, ok=False), "--max-tokens")
