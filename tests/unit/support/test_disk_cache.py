import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import disk_cache
from tests.support.disk_cache import cached_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TELECINE_TEST_CACHE", str(tmp_path / "cache"))


def entry(*inputs):
    return cached_folder("entry", inputs, lambda folder: (folder / "file").touch())


def test_a_path_counts_by_its_bytes_and_not_by_its_place(tmp_path):
    for folder in "here", "there":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weights").write_text("same")
    assert entry(tmp_path / "here") == entry(tmp_path / "there")
    (tmp_path / "there" / "weights").write_text("other")
    assert entry(tmp_path / "here") != entry(tmp_path / "there")


def test_other_inputs_or_libraries_give_another_entry(monkeypatch):
    first = entry({"max_tokens": 3})
    assert entry({"max_tokens": 4}) != first
    monkeypatch.setattr(disk_cache, "_library_versions", lambda: {"transformers": "0"})
    assert entry({"max_tokens": 3}) != first


def test_concurrent_callers_write_once_and_see_it_whole():
    writes = []

    def write(folder):
        writes.append(folder)
        time.sleep(0.05)
        (folder / "file").write_text("whole")

    def read(_):
        return (cached_folder("entry", [], write) / "file").read_text()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(read, range(3))) == ["whole"] * 3
    assert len(writes) == 1


def test_a_failed_write_leaves_no_entry():
    def fail(folder):
        (folder / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        cached_folder("entry", [], fail)
    assert [path.name for path in entry().iterdir()] == ["file"]
