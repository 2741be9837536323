"""This process's limit on open files, and the errors that come of reaching it."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from telecine_server.errors import Unavailable


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_open_file_limit() -> None:
    """Raises the soft limit to the hard one, since each client's connection is an open file."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_out_of_descriptors(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, says that no more files can be opened."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_out_of_descriptors, error.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and is_out_of_descriptors(error.__cause__)


@contextmanager
def descriptor_errors() -> Iterator[None]:
    """Replaces any error that a lack of descriptors caused with one that a client may retry."""
    try:
        yield
    except Exception as error:
        if not is_out_of_descriptors(error):
            raise
        raise Unavailable(
            f"the server has too many open files (its limit is {open_file_limit()}): "
            "try again, or raise its ulimit -n"
        ) from error
