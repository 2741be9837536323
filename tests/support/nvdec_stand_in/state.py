"""The stand-in driver's settings and counters, which all of its processes share. See state.h."""

import ctypes
import mmap
import re
from pathlib import Path

FUNCTIONS = re.findall(r"ENTER\w*\((cu\w+)\);", Path(__file__).with_name("driver.c").read_text())
_FAULTS = ["works", "fails", "crashes", "hangs"]


def _longs(names):
    return [(name, ctypes.c_long) for name in names.split()]


class _Function(ctypes.Structure):
    _fields_ = _longs("calls fault fault_at fault_count")


class State(ctypes.Structure):
    _fields_ = [
        *_longs("engines av1 contexts decoders bytes peak_bytes default_stream_uses stalled"),
        ("functions", _Function * len(FUNCTIONS)),
    ]

    @classmethod
    def open(cls, path):
        with Path(path).open("a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def reset(self, engines=2, av1=True):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))
        self.engines, self.av1 = engines, av1

    def calls(self, function):
        return self.functions[FUNCTIONS.index(function)].calls

    def inject(self, function, fault, after=0, count=2**40):
        """After that many more good calls, the function "fails", "crashes" or "hangs" `count`
        times. "works" ends a fault, and a hang with it.
        """
        entry = self.functions[FUNCTIONS.index(function)]
        entry.fault_at, entry.fault_count = entry.calls + after + 1, count
        entry.fault = _FAULTS.index(fault)
