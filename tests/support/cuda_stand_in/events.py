"""Records each copy and sync, with the line of telecine or transformers that caused it."""

import json
import os
import sys
from typing import NamedTuple

FOLDER_VARIABLE = "CUDA_STAND_IN_EVENTS"

TO_DEVICE, TO_HOST, SYNC = "to device", "to host", "sync"


class Event(NamedTuple):
    kind: str
    where: str
    nbytes: int
    blocking: bool  # Whether the calling thread waits for the device.


recorded = []


def record(kind, nbytes=0, blocking=True):
    event = Event(kind, _caller(), nbytes, blocking)
    if folder := os.environ.get(FOLDER_VARIABLE):
        with open(f"{folder}/{os.getpid()}.jsonl", "a") as file:  # noqa: PTH123
            print(json.dumps(event), file=file)
    else:
        recorded.append(event)


def read(folder):
    """The events of every process that ran under `environment(folder)`."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    return [Event(*json.loads(line)) for line in lines]


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        path = frame.f_code.co_filename
        if "/telecine_" in path or "/transformers/" in path:
            return f"{'/'.join(path.split('/')[-2:])}:{frame.f_lineno}"
    return "?"
