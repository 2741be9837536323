"""Keeps generated checkpoints and reference answers between test runs.

An entry is named by a hash of everything that it depends on, so it is never stale. The folder can
be deleted whenever no test is running.
"""

import hashlib
import json
import os
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock

_DEFAULT_FOLDER = Path(__file__).parents[2] / "build" / "test-cache"
_LIBRARIES = (
    "av",
    "jinja2",
    "numpy",
    "pillow",
    "safetensors",
    "tokenizers",
    "torch",
    "torchcodec",
    "torchvision",
    "transformers",
)


def cached_folder(name, inputs, write):
    """Returns a folder that `write(folder)` has filled, now or in an earlier run. Do not change it.

    `inputs` is anything that JSON can hold. A `Path` in it stands for the bytes of that file or
    folder. The versions of the libraries count as inputs too.
    """
    described = json.dumps([inputs, _library_versions()], sort_keys=True, default=_hash_content)
    key = hashlib.sha256(described.encode()).hexdigest()[:32]
    root = Path(os.environ.get("TELECINE_TEST_CACHE", _DEFAULT_FOLDER))
    root.mkdir(parents=True, exist_ok=True)
    entry = root / f"{name}-{key}"
    with FileLock(f"{entry}.lock"):
        if not entry.exists():
            # The rename is atomic, so a run that is killed leaves no half-written entry.
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                unfinished = Path(scratch, "entry")
                unfinished.mkdir()
                write(unfinished)
                unfinished.rename(entry)
    return entry


def _hash_content(path):
    if path.is_dir():
        return {child.name: _hash_content(child) for child in path.iterdir()}
    with path.open("rb") as file:
        # FFmpeg and Pillow also go by the suffix.
        return hashlib.file_digest(file, "sha256").hexdigest() + path.suffix


@cache
def _library_versions():
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def model_identity(model):
    """The input that stands for a checkpoint: a folder's bytes, or a hub model's commit."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    commit = Path(hf_hub_download(model, "config.json")).parent.name
    return f"{model}@{commit}"
