"""Lets torchcodec, which needs shared FFmpeg libraries, run on the copies inside PyAV's wheel."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av


@contextmanager
def torchcodec_environment() -> Iterator[dict[str, str]]:
    """The environment for a child process. Both decoders then use the very same FFmpeg."""
    bundled = Path(av.__file__).parent.with_name("av.libs")
    with tempfile.TemporaryDirectory() as links:
        for library in bundled.iterdir():
            if name := re.match(r"(lib(?:av|sw)\w+)-\w+(\.so\.\d+)", library.name):
                Path(links, name[1] + name[2]).symlink_to(library)
        paths = links, str(bundled), os.environ.get("LD_LIBRARY_PATH")
        yield os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}
