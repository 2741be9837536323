"""Fixtures for tiny checkpoints. Each is generated once and then copied from the disk cache."""

import shutil
from functools import cache, partial
from pathlib import Path

import pytest

from tests.support.disk_cache import cached_folder, model_identity
from tests.support.tiny_model import REAL_MODEL, write_tiny_model

_GENERATORS = [
    Path(__file__).with_name(f"{module}.py")
    for module in (
        "checkpoints",
        "lookalikes",
        "published",
        "tiny_families",
        "tiny_model",
        "weights",
    )
]


def _private_copy(tmp_path_factory, name, write, *inputs):
    """Copies the cached checkpoint, so that no test can spoil it for later runs."""
    cached = cached_folder(name, [*_GENERATORS, *inputs], write)
    return shutil.copytree(cached, tmp_path_factory.mktemp(name), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A SmolVLM with random weights and the real processor."""
    processor = model_identity(REAL_MODEL)
    return _private_copy(tmp_path_factory, "tiny-model", write_tiny_model, processor)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """An InternVL whose frames are 56 pixels a side, so that the model takes almost no time."""
    from tests.support.tiny_families import write_family

    return _private_copy(tmp_path_factory, "small-model", partial(write_family, "internvl"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from the name of an architecture to a tiny checkpoint of it."""
    from tests.support.lookalikes import write_lookalike

    @cache
    def folder_of(name):
        return _private_copy(tmp_path_factory, name, partial(write_lookalike, name))

    return folder_of


@pytest.fixture(scope="session")
def published(real_data, tmp_path_factory):
    """Like `checkpoint`, with the published config, template and tokenizer."""
    from tests.support.published import write_published

    @cache
    def folder_of(name):
        write = partial(write_published, name, real_data)
        return _private_copy(tmp_path_factory, name, write, real_data / "checkpoints")

    return folder_of
