"""Runs `telecine serve` as a child process, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from telecine.errors import TelecineError

_STOP_SECONDS = 30


class LocalServer(NamedTuple):
    """A server that is ready, and its process."""

    address: str
    metrics_url: str
    process: "subprocess.Popen[str]"


@contextmanager
def local_server(
    model: str, *options: str, env: Mapping[str, str] | None = None, under: Sequence[str] = ()
) -> Iterator[LocalServer]:
    """Waits until the server is ready. On leaving, it stops with everything that it started.

    `under` is a command that runs it, such as taskset.
    """
    ports = "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
    command = [*under, sys.executable, "-P", "-m", "telecine", "serve", model, *ports, *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=env, process_group=0
    ) as process:
        try:
            assert process.stdout
            for line in process.stdout:
                if ready := re.match(r"ready: grpc (\S+) metrics (\S+)", line):
                    break
            else:
                raise TelecineError("the server did not start; its log above says why")
            yield LocalServer(ready[1], ready[2], process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
