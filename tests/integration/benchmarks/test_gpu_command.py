import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.gpu import SECTIONS, Section, run_section

RISKIEST = ["server", "decode-beside-busy-gpu"]
REST = [name for name in SECTIONS if name not in (*RISKIEST, "tests")]


def make_gpu(tmp_path, *options):
    arguments = f"ARGS=--out {tmp_path / 'gpu.json'} {' '.join(options)}"
    run = subprocess.run(["make", "gpu", arguments], cwd=Path(__file__).parents[3])
    return run.returncode, json.loads((tmp_path / "gpu.json").read_text())


def test_a_whole_server_and_then_decoding_come_first(tmp_path):
    assert [*SECTIONS][:2] == RISKIEST
    status, report = make_gpu(tmp_path, "--only", *RISKIEST)
    assert (status, report["failed"]) == (0, [])
    assert [figure["query"] for figure in report["server"] if "query" in figure][-1] == "image"


@pytest.mark.full
def test_it_reports_what_the_host_lacks_and_runs_the_rest(tmp_path):
    status, report = make_gpu(tmp_path, "--only", *REST)
    assert (status, report["failed"]) == (0, [])
    has_nvdec = next(each["ok"] for each in report["host"] if each["subject"] == "nvdec")
    assert ("lacks" in report["throughput-nvdec"][0]) != has_nvdec
    assert report["pixel-kernel"][0]["kernel_ms"] > 0


def test_a_section_that_runs_too_long_fails_the_command_and_the_next_still_runs(tmp_path):
    status, report = make_gpu(tmp_path, "--seconds 0.1 --only host tower")
    assert status
    assert report["failed"] == ["host", "tower"]
    assert report["host"] == [{"failed": "it ran for over 0.1 s"}]


@pytest.mark.parametrize(
    ("generator", "failure"), [("os:abort", "status -6"), ("math:sqrt", "TypeError")]
)
def test_a_crash_or_an_error_is_a_failure(generator, failure):
    (figure,) = run_section(Section(generator, 60))
    assert failure in figure["failed"]
