"""A decode worker: `python -m telecine_server.decode.worker DECODER SLOT_DESCRIPTOR`.

It reads jobs from standard input and replies on standard output, one JSON object a line: an
`array` for each array that the job gives, a `beat` now and then, and last `done` or `error`.
It exits when its input closes.
"""

import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from telecine_server.decode import heartbeat
from telecine_server.decode.decoder import decoder_class
from telecine_server.decode.image import image_size, read_image
from telecine_server.decode.index import Run, Track
from telecine_server.decode.pyav.probe import probe
from telecine_server.decode.pyav.sound import write_sound
from telecine_server.decode.slot import Slot
from telecine_server.errors import ServerError

Message = dict[str, Any]

_PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, decoder: str, slot: Slot) -> None:
        self._slot = slot
        self._unacknowledged = False
        self._waited = 0.0
        # Whatever a library prints goes to the log, not into the replies.
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        heartbeat.listeners.append(lambda: print('{"beat": true}', file=self._replies))
        self._decoder = decoder_class(decoder)()

    def serve(self) -> None:
        jobs: dict[str, Callable[..., Message]] = {
            "ping": lambda: {"on_gpu": self._decoder.on_gpu},
            "probe_video": self._probe_video,
            "decode_runs": self._decode_runs,
            "probe_image": lambda path: {"size": image_size(path)},
            "decode_image": self._decode_image,
            "decode_sound": self._decode_sound,
        }
        while line := sys.stdin.readline():
            job = json.loads(line)
            started, self._waited = time.perf_counter(), 0.0
            try:
                result = jobs[job.pop("job")](**job)
                reply: Message = {
                    "done": result | {"seconds": time.perf_counter() - started - self._waited}
                }
            except ServerError as error:
                reply = {"error": type(error).__name__, "message": str(error)}
            except OSError as error:
                reply = {
                    "error": "InvalidRequest",
                    "message": f"the file cannot be read: {error.strerror}",
                }
            self._await_acknowledgement()
            print(json.dumps(reply), file=self._replies)

    def _probe_video(self, path: str) -> Message:
        index = probe(path)
        self._send(index.pts)
        return {"track": asdict(index.track), "keyframes": index.keyframes.tolist()}

    def _decode_runs(self, path: str, track: Message, runs: list[Message], planes: bool) -> Message:
        self._decoder.frames_decoded = 0
        for frame in self._decoder.decode(path, Track(**track), [Run(**r) for r in runs], planes):
            self._send(frame)
        return {"frames_decoded": self._decoder.frames_decoded}

    def _decode_image(self, path: str) -> Message:
        self._send(read_image(path))
        return {}

    def _decode_sound(self, path: str, target: str) -> Message:
        write_sound(path, target)
        return {}

    def _send(self, array: Any) -> None:
        self._await_acknowledgement()
        print(json.dumps({"array": self._slot.write(array)}), file=self._replies)
        self._unacknowledged = True

    def _await_acknowledgement(self) -> None:
        if self._unacknowledged:
            started = time.perf_counter()
            if not sys.stdin.readline():
                sys.exit()
            self._waited += time.perf_counter() - started
            self._unacknowledged = False


if __name__ == "__main__":
    if sys.platform == "linux":  # A hung worker would not notice that its server was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(5)  # Decoding gets the cores that the server and the engine leave spare.
    Worker(sys.argv[1], Slot(int(sys.argv[2]))).serve()
