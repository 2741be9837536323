"""A decode worker: `python -m telecine_media.workers.main DECODER SLOT SOCKET...`.

The slot and the sockets are file descriptors.

A thread serves each socket in use. It reads jobs and replies with one JSON object a line: a `beat`
at once and then now and again, an `array` for each array that the job gives, and last `done` or
`error`.
The server answers an array with an empty line once it has taken it, or with `stop` to end the job.
The first job is `start`. The worker exits when a socket closes.
"""

import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np

from telecine_media import _heartbeat
from telecine_media.backends import cuda
from telecine_media.backends.base import Decoder, decoder_class
from telecine_media.backends.decoder_cache import DecoderCache
from telecine_media.backends.gpu import DeviceFrame, GpuInfo
from telecine_media.backends.pyav.audio import write_audio
from telecine_media.backends.pyav.probe import probe
from telecine_media.errors import InvalidRequest, UserFacingError
from telecine_media.image import image_size, read_image
from telecine_media.index import Run, Track
from telecine_media.workers.slots import DeviceSlotWriter, HostSlot

Message = dict[str, Any]

_PR_SET_PDEATHSIG = 1
_STOP = "stop\n"


class _Stopped(Exception):
    """The server has cancelled the running job."""


class Worker:
    """The state that the threads of a worker process share."""

    def __init__(self, decoder: str, slot: HostSlot, sockets: Sequence[int]) -> None:
        self._class = decoder_class(decoder)
        self._sockets = sockets
        self.slot = slot
        self.gpu: GpuInfo | None = None

    def serve(self) -> None:
        Connection(self, self._sockets[0]).serve()

    def start(self, device_bytes: int) -> None:
        if device_bytes and self._class.is_built_for_gpu():
            self.gpu = GpuInfo.open(device_bytes)
            self._cache = DecoderCache(self.gpu.decoder_bytes)
            for descriptor in self._sockets[1 : self.gpu.engines]:
                threading.Thread(target=Connection(self, descriptor).serve).start()
        else:
            os.nice(5)  # Decoding gets the cores that the server and the engine leave spare.

    def new_decoder(self) -> Decoder:
        return self._class(self._cache if self.gpu else None)


class Connection:
    """Serves the jobs that arrive on one socket, on one thread."""

    _decoder: Decoder
    _device_slot: DeviceSlotWriter

    def __init__(self, worker: Worker, descriptor: int) -> None:
        self._worker, self._socket = worker, socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile()
        self._unacknowledged = False
        self._waited = 0.0

    def serve(self) -> None:
        _heartbeat.set_listener(lambda: self._reply({"beat": True}))
        try:
            while True:
                line = self._read_line()
                if line != _STOP:  # A job may have ended by itself before its stop arrived.
                    self._reply({"beat": True})  # A failure before this is not the file's fault.
                    self._reply(self._run(json.loads(line)))
        except ConnectionError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _run(self, job: Message) -> Message:
        jobs: dict[str, Callable[..., Message]] = {
            "start": self._start,
            "attach": self._attach,
            "probe_video": self._probe_video,
            "decode_runs": self._decode_runs,
            "probe_image": lambda path: {"size": image_size(path)},
            "decode_image": self._decode_image,
            "decode_audio": self._decode_audio,
        }
        started, self._waited = time.perf_counter(), 0.0
        try:
            result = jobs[job.pop("job")](**job)
            result["seconds"] = time.perf_counter() - started - self._waited
            reply: Message = {"done": result}
        except _Stopped:
            reply = {"done": {}}
        except UserFacingError as error:
            reply = {"error": type(error).__name__, "message": str(error)}
        except ConnectionError:
            raise
        except OSError as error:
            reply = {
                "error": "InvalidRequest",
                "message": f"the file cannot be read: {error.strerror}",
            }
        self._await_acknowledgement()
        return reply

    def _start(self, device_bytes: int) -> Message:
        self._worker.start(device_bytes)
        if gpu := self._worker.gpu:
            return {"gpu": asdict(gpu)}
        self._decoder = self._worker.new_decoder()
        return {"gpu": None}

    def _attach(self, handle: str) -> Message:
        assert self._worker.gpu
        cuda.use_context()
        self._device_slot = DeviceSlotWriter(handle, self._worker.gpu.slot_bytes)
        self._decoder = self._worker.new_decoder()
        return {}

    def _probe_video(self, path: str) -> Message:
        index = probe(path)
        self._send(index.pts)
        return {"track": asdict(index.track), "keyframes": index.keyframes.tolist()}

    def _decode_runs(self, path: str, track: Message, runs: list[Message], planes: bool) -> Message:
        self._decoder.frames_decoded = 0
        frames = self._decoder.decode(path, Track(**track), [Run(**run) for run in runs], planes)
        try:
            with closing(frames):
                for frame in frames:
                    self._send(frame)
        except InvalidRequest:
            if self._worker.gpu:
                cuda.check_context()  # Libraries report a failed GPU as they do a bad file.
            raise
        return {"frames_decoded": self._decoder.frames_decoded}

    def _decode_image(self, path: str) -> Message:
        self._send(np.asarray(read_image(path)))
        return {}

    def _decode_audio(self, path: str, target: str) -> Message:
        write_audio(path, target)
        return {}

    def _send(self, array: Any) -> None:
        if not self._await_acknowledgement():
            raise _Stopped
        slot = self._device_slot if isinstance(array, DeviceFrame) else self._worker.slot
        self._reply({"array": slot.write(array)})
        self._unacknowledged = True

    def _await_acknowledgement(self) -> bool:
        """Waits until the server has taken the last array. False if it has stopped the job."""
        if not self._unacknowledged:
            return True
        started = time.perf_counter()
        line = self._read_line()
        self._waited += time.perf_counter() - started
        self._unacknowledged = False
        return line != _STOP

    def _read_line(self) -> str:
        if line := self._lines.readline():
            return line
        raise ConnectionError

    def _reply(self, message: Message) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    if sys.platform == "linux":  # A hung worker would not notice that its server was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    slot_descriptor, *socket_descriptors = map(int, sys.argv[2:])
    Worker(sys.argv[1], HostSlot(slot_descriptor), socket_descriptors).serve()
