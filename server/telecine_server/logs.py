"""The server's log: its own lines and progress, without other libraries' noise."""

import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 30
_LEVEL_VARIABLE = "TELECINE_LOG_LEVEL"  # It carries the level to child processes.
# Libraries read these as they are imported, and child processes inherit them. Errors still show.
_QUIET = {
    "FLASHINFER_LOGGING_LEVEL": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_LOGS": "-all",
    "TRANSFORMERS_VERBOSITY": "error",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


def set_log_level(level: str) -> None:
    """Sets the level for `log_to_stderr`. At debug, libraries also log as they do by default."""
    os.environ[_LEVEL_VARIABLE] = level.upper()
    if level != "debug":
        quiet_libraries()


def quiet_libraries() -> None:
    """Quiets libraries that are imported after this. A variable that the user set is kept."""
    if "PYTHONWARNINGS" not in os.environ:
        warnings.simplefilter("ignore")
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def log_to_stderr() -> None:
    package_logs = [logging.getLogger(name) for name in ("telecine_server", "telecine_media")]
    if package_logs[0].handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for package_log in package_logs:
        package_log.addHandler(handler)
        package_log.setLevel(os.environ.get(_LEVEL_VARIABLE, "INFO"))
        package_log.propagate = False
    # Libraries' loggers with no handler of their own would print their warnings through this.
    assert logging.lastResort
    if not log.isEnabledFor(logging.DEBUG):
        logging.lastResort.setLevel(logging.ERROR)


@contextmanager
def progress(step: str, amount_done: Callable[[], str] | None = None) -> Iterator[None]:
    """Logs a step of start-up as it begins, and again every half minute until it ends."""
    started, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(_REMINDER_SECONDS):
            done = f", {amount_done()}" if amount_done else ""
            log.info("still %s after %.0f s%s", step, time.monotonic() - started, done)

    log.info("%s", step)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
