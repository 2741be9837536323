"""Counts compiling as progress. vLLM compiles some kernels only when a request first needs them.

CPU time alone is no sign of progress: a thread that waits for a hung GPU spins.
"""

import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil  # type: ignore[import-untyped]

from telecine_server.engine.heartbeat import Heartbeat

# The functions that compile a kernel or a graph, by module and name.
_COMPILERS = {
    ("triton.compiler.compiler", "compile"),
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._inductor.compile_fx", "compile_fx"),
}
_POLL_SECONDS = 3
_BUSY_SECONDS = 0.1  # The CPU time in one poll that counts as work.


def beat_while_compiling(heartbeat: Heartbeat) -> None:
    """Watches the calling thread, and the compilers that this process starts, from now on."""
    threading.Thread(target=_watch, args=[heartbeat, threading.get_ident()], daemon=True).start()


def _watch(heartbeat: Heartbeat, thread: int) -> None:
    own, children = time.process_time(), _children_cpu_seconds()
    while True:
        count = heartbeat.count
        time.sleep(_POLL_SECONDS)
        if heartbeat.count != count:
            continue
        own_before, children_before = own, children
        own, children = time.process_time(), _children_cpu_seconds()
        works_in_compiler = own - own_before > _BUSY_SECONDS and _is_compiling(thread)
        if works_in_compiler or abs(children - children_before) > _BUSY_SECONDS:
            heartbeat.beat()


def _is_compiling(thread: int) -> bool:
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _COMPILERS
        for frame, _ in traceback.walk_stack(sys._current_frames().get(thread))
    )


def _children_cpu_seconds() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds
