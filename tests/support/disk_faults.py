"""Real faults for tests of storage: a limit on open files, and read-only and full disks."""

import os
import resource
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def open_file_limit(limit, pid=0):
    """Lowers a process's soft limit for the block. By default, the process is this one."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


def no_free_descriptors():
    return open_file_limit(0)


class SmallDisk:
    """A file system of 1 MB, which a test can fill or make read-only."""

    def __init__(self, path, holder):
        self.path, self._holder = path, holder

    def make_read_only(self):
        print(file=self._holder.stdin, flush=True)
        assert self._holder.stdout.readline() == "done\n"

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self.path / "filler").write_bytes(bytes(2**21))


@contextmanager
def small_disk(mount_point):
    """Mounts it in a child's own namespace, so that it goes when the child does."""
    script = (
        'mount -t tmpfs -o size=1m tmpfs "$0" && echo done && read _ && '
        'mount -o remount,bind,ro "$0" && echo done && read _'
    )
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", "--mount", *as_root, "sh", "-c", script, mount_point]
    mount_point.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if holder.stdout.readline() != "done\n":
            pytest.skip("this user cannot mount a file system")
        try:
            yield SmallDisk(mount_point.joinpath(f"/proc/{holder.pid}/root{mount_point}"), holder)
        finally:
            holder.kill()  # Other children may have inherited its input.
