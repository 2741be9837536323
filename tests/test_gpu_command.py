import json
import subprocess
from pathlib import Path

from benchmarks.gpu import SECTIONS


def test_it_reports_what_the_host_lacks_and_runs_the_rest(tmp_path):
    sections = [name for name in SECTIONS if name != "tests"]
    options = f"ARGS=--out {tmp_path / 'gpu.json'} --only {' '.join(sections)}"
    subprocess.run(["make", "gpu", options], cwd=Path(__file__).parents[1], check=True)
    report = json.loads((tmp_path / "gpu.json").read_text())
    has_nvdec = next(each["ok"] for each in report["host"] if each["subject"] == "nvdec")
    failed = {name for name in sections if "did_not_run" in report[name][-1]}
    assert failed == (set() if has_nvdec else {"throughput-nvdec", "throughput-dali"})
    assert report["pixel-kernel"][0]["kernel_ms"] > 0
