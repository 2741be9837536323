"""A decode worker: `python -m telecine_media.workers.main DECODER SLOT SOCKET...`.

The slot and the sockets are file descriptors.

A thread serves each socket in use. It reads jobs and replies with one JSON object a line: a `beat`
at once and then now and again, an `array` for each array that the job gives, and last `done` or
`error`. The server answers an array with an empty line once it has taken it. It may send `stop` at
any time, which ends the job at its next array or beat. The first job is `start`. The worker exits
when a socket closes.
"""

import ctypes
import json
import os
import select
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
from telecine_media.errors import InvalidRequest, UserFacingError, shortage_behind
from telecine_media.image import image_size, read_image
from telecine_media.index import Run, Track
from telecine_media.limits import IDLE_DECODER_S
from telecine_media.workers.slots import DeviceSlotWriter, HostSlot

Message = dict[str, Any]

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_STOP = b"stop"


class _Stopped(BaseException):
    """The server has cancelled the running job. It is no failure, so the decoder is kept."""


class _Lines:
    """The lines that the server sends on one socket."""

    def __init__(self, source: socket.socket) -> None:
        self._source, self._buffer = source, bytearray()
        self._poll = select.poll()
        self._poll.register(source, select.POLLIN)

    def read(self) -> bytes:
        while b"\n" not in self._buffer:
            self._receive()
        line, _, self._buffer = self._buffer.partition(b"\n")
        return bytes(line)

    def wait(self, seconds: float) -> bool:
        """Returns whether anything has arrived within that time."""
        return bool(self._buffer or self._poll.poll(1000 * seconds))

    def has_stop(self) -> bool:
        """During a job, the only other lines are empty."""
        if self._poll.poll(0):
            self._receive()
        return _STOP in self._buffer

    def _receive(self) -> None:
        if not (received := self._source.recv(2**16)):
            raise ConnectionError
        self._buffer += received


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

    _decoder: Decoder | None = None
    _device_slot: DeviceSlotWriter

    def __init__(self, worker: Worker, descriptor: int) -> None:
        self._worker, self._socket = worker, socket.socket(fileno=descriptor)
        self._lines = _Lines(self._socket)
        self._next_trim = time.monotonic() + IDLE_DECODER_S
        self._unacknowledged = False
        self._waited = 0.0

    def serve(self) -> None:
        _heartbeat.set_listener(self._beat)
        try:
            while True:
                line = self._lines.read()
                if line != _STOP:  # A job may have ended by itself before its stop arrived.
                    self._reply({"beat": True})  # A failure before this is not the file's fault.
                    self._reply(self._run(json.loads(line)))
                if not self._worker.gpu:  # The GPU's decoders have a budget of their own.
                    self._trim_until_next_job()
        except ConnectionError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _beat(self) -> None:
        if self._lines.has_stop():
            raise _Stopped
        self._reply({"beat": True})

    def _trim_until_next_job(self) -> None:
        """Gives back memory every few seconds, also when small jobs keep the worker busy."""
        while True:
            remaining = self._next_trim - time.monotonic()
            if remaining > 0 and self._lines.wait(remaining):
                return
            if self._decoder:
                self._decoder.close_idle()
            self._worker.slot.free_pages()
            if hasattr(_LIBC, "malloc_trim"):
                _LIBC.malloc_trim(0)
            self._next_trim = time.monotonic() + IDLE_DECODER_S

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
        except ConnectionError:
            raise
        except (UserFacingError, OSError, MemoryError) as error:
            failure = _for_user(error)
            reply = {"error": type(failure).__name__, "message": str(failure)}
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
        assert self._decoder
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
        line = self._lines.read()
        self._waited += time.perf_counter() - started
        self._unacknowledged = False
        return line != _STOP

    def _reply(self, message: Message) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")


def _for_user(error: Exception) -> UserFacingError:
    if shortage := shortage_behind(error):
        return shortage
    if isinstance(error, UserFacingError):
        return error
    assert isinstance(error, OSError)
    return InvalidRequest(f"the file cannot be read: {error.strerror}")


if __name__ == "__main__":
    if sys.platform == "linux":  # A hung worker would not notice that its server was killed.
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    slot_descriptor, *socket_descriptors = map(int, sys.argv[2:])
    Worker(sys.argv[1], HostSlot(slot_descriptor), socket_descriptors).serve()
