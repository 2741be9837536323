"""Runs a peer as a child process."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.ffmpeg_libraries import torchcodec_environment


class PeerFailed(Exception):
    """A peer did not start, or refused the work."""


@contextmanager
def peer_process(
    command: Sequence[str], env: Mapping[str, str], log: Path, **pipes: Any
) -> Iterator["subprocess.Popen[str]"]:
    """On leaving, it is killed with everything that it started."""
    with torchcodec_environment() as inherited, log.open("a") as file:
        streams = {"stdout": file, "stderr": file} | pipes
        with subprocess.Popen(
            command, env=inherited | dict(env), text=True, process_group=0, **streams
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
