"""A start reads only the weights that have changed, and the checkpoint's digest stays the same."""

import os

import pytest

from telecine_server.models.checkpoint import files_digest
from telecine_server.storage import file_hashes
from telecine_server.storage.media_file import hash_file


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"a" * 2**24)
    return path


@pytest.fixture
def reads(monkeypatch):
    paths = []
    monkeypatch.setattr(
        file_hashes, "hash_file", lambda path: paths.append(path) or hash_file(path)
    )
    return paths


def test_a_file_is_read_again_only_when_it_or_its_record_changes(
    tmp_path, weights, reads, monkeypatch
):
    def reads_after_two_starts():
        for _ in range(2):
            assert files_digest([weights], tmp_path / "cache") == files_digest([weights])
        return len(reads)

    monkeypatch.setattr(file_hashes, "_SETTLED_NS", 0)
    assert reads_after_two_starts() == 1
    before = weights.stat()
    weights.write_bytes(b"b" * 2**24)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reads_after_two_starts() == 2
    for record in tmp_path.glob("cache/hashes-v1/*"):
        record.write_bytes(b"\xff")
    assert reads_after_two_starts() == 3


def test_a_file_that_was_just_written_is_not_remembered(tmp_path, weights, reads, monkeypatch):
    monkeypatch.setattr(file_hashes, "_SETTLED_NS", 10**12)
    files_digest([weights], tmp_path / "cache")
    assert reads == [weights]
    assert not (tmp_path / "cache").exists()
