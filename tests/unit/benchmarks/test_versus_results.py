"""The side-by-side benchmark's checks, medians and chart."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.versus.display import lines, write_chart
from benchmarks.versus.options import chosen_cases, parse
from benchmarks.versus.results import Results, is_sound
from benchmarks.versus.same_work import differences
from benchmarks.versus.work import Outcome, Reply

REPLY = Reply("A", 100, 2, [0, 9])
HOST = {"hardware": {"cores": 2, "cpu": "a CPU", "gpu": "none"}}


def measured(path, name, **outcomes):
    """The summary on disk of one case, given the outcomes of its first rows."""
    cases = chosen_cases(parse("", ["--only", name, "--model", "real-weights"]))
    results = Results(path / "results.json", cases[-1:], HOST)
    for row, runs in zip(cases[-1].rows, outcomes.values(), strict=False):
        for outcome in runs:
            results.add(cases[-1], "real-weights", row, outcome)
    summary = json.loads((path / "results.json").read_text())
    return summary, summary["cases"][0]["rows"]


def taking(*seconds, reply=REPLY, found_in="nowhere"):
    return [Outcome(each, [reply], frozenset({found_in})) for each in seconds]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt_tokens": 101}, "prompt tokens"),
        ({"output_tokens": 1}, "output tokens"),
        ({"frame_indices": [0, 8]}, "frames"),
        ({"text": "B"}, "answers"),
    ],
)
def test_each_kind_of_difference_is_named(change, words):
    (found,) = differences([REPLY, REPLY], [REPLY, replace(REPLY, **change)], True)
    assert found.startswith(f"{words} differ in 1 of 2 replies")


def test_what_is_not_a_difference():
    alike = replace(REPLY, text=" A", frame_indices=None, cached_tokens=64)
    assert not differences([REPLY], [alike], True)
    assert not differences([REPLY], [replace(REPLY, text="B")], has_real_weights=False)


def test_a_missing_reply_is_a_difference():
    assert differences([REPLY, REPLY], [REPLY], True) == ["1 replies against 2"]


def test_ratios_are_of_medians(tmp_path):
    summary, rows = measured(
        tmp_path, "cold", ours=taking(2, 9, 1), best=taking(5), slow=taking(50)
    )
    assert rows["telecine"]["seconds"] == {"median": 2, "min": 1, "max": 9, "runs": 3}
    assert (rows["vllm-best"]["ratio"], rows["vllm-best"]["met"]) == (2.5, True)
    assert (rows["vllm-defaults"]["ratio"], rows["vllm-defaults"]["met"]) == (25, False)
    assert is_sound(summary)


@pytest.mark.parametrize(("both", "met"), [(5, True), (6, False)])
def test_a_target_may_be_a_ceiling(tmp_path, both, met):
    _, rows = measured(tmp_path, "subtitles", both=taking(both), one=taking(4))
    assert (rows["one-setting"]["ratio"], rows["one-setting"]["met"]) == (both / 4, met)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("cold", taking(1), taking(50) + taking(50, reply=replace(REPLY, prompt_tokens=200))),
        ("cold", taking(1, found_in="memory"), taking(50)),
        ("cold", taking(1), taking(50, found_in="memory")),
        ("restart", taking(1), taking(50)),
    ],
)
def test_unlike_work_meets_no_target(tmp_path, name, ours, theirs):
    summary, rows = measured(tmp_path, name, ours=ours, theirs=theirs)
    assert rows["vllm-best"]["met"] is None
    assert not is_sound(summary)
    assert any("NOT THE SAME WORK" in line for line in lines(summary))


def test_the_chart_shows_what_was_measured(tmp_path):
    summary, _ = measured(tmp_path, "cold", ours=taking(2, 3, 4), best=taking(4.5))
    write_chart(summary, tmp_path / "chart.svg")
    text = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "ratio 1.50; at least 2 times as fast: missed" in text
    assert "vllm-best" in text and "vllm-defaults" not in text
