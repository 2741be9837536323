"""The container's files, as far as they can be checked without building it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from telecine import Video
from tests.support.media import clip

ROOT = Path(__file__).parents[3]


def test_each_dashboard_query_names_served_metrics_and_labels(vllm_server, tmp_path):
    vllm_server.client.ask(Video(clip(tmp_path / "clip.mp4", seed=51), 1), "?", max_tokens=2)
    labels = {sample.name: set(sample.labels) for sample in vllm_server.metrics().samples}
    panels = json.loads((ROOT / "deploy/grafana/telecine.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert targets
    for target in targets:
        (metric,) = re.findall(r"(?:telecine_|vllm:)\w+", target["expr"])
        used = re.findall(r"(?:by \(|\{\{)(\w+)", target["expr"] + target["legendFormat"])
        assert set(used) <= labels[metric]


def test_the_health_check(tiny_server):
    check = [sys.executable, ROOT / "deploy/healthcheck.py"]
    assert subprocess.run([*check, tiny_server.address]).returncode == 0
    not_grpc = tiny_server.metrics_url.split("/")[2]
    assert subprocess.run([*check, not_grpc]).returncode == 1


def test_the_dockerfile_passes_its_linter():
    if not (hadolint := Path(sys.executable).with_name("hadolint")).exists():
        pytest.skip("hadolint has no build for this machine")
    run = subprocess.run([hadolint, ROOT / "Dockerfile.cuda"], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "")


def test_the_images_python_packages_resolve(tmp_path):
    uv, lock = Path(sys.executable).with_name("uv"), ROOT / "requirements/cuda.txt"
    wanted = ROOT / "pyproject.toml", "--extra=vllm", "--extra=dali", "--extra=decord"
    image = "--python-version=3.14", "--python-platform=x86_64-manylinux_2_35"
    command = [uv, "pip", "compile", "-q", "--no-header", "--no-annotate", "-c", lock]
    resolved = subprocess.check_output([*command, *wanted, *image], cwd=tmp_path, text=True).split()
    assert "vllm==0.32.0" in resolved
    assert set(resolved) <= set(lock.read_text().split())
