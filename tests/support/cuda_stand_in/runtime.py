"""Puts the stand-in in place of `torch.cuda`, for the rest of the process's life."""

import gc
import threading
import time
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.cuda_stand_in.events import SYNC, record
from tests.support.cuda_stand_in.memory import CONTEXT_BYTES, allocator, is_pinned, pin
from tests.support.cuda_stand_in.tensors import CUDA, Mode, on_host

NAME = "CUDA stand-in"

_thread = threading.local()
_handles = count()


class Event:
    """A CUDA event that is always complete, because the stand-in does all work at once."""

    def __init__(self, *arguments, **options):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        record(SYNC)


class Stream:
    device = CUDA

    def __init__(self, *arguments, **options):
        self.cuda_stream = next(_handles)

    def __enter__(self):
        vars(_thread).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *error):
        _thread.streams.pop()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        record(SYNC)


_DEFAULT_STREAM = Stream()


def _current_stream(device=None):
    return (getattr(_thread, "streams", None) or [_DEFAULT_STREAM])[-1]


def _set_memory_fraction(fraction, device=None):
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    allocator.limit = int(fraction * allocator.total)


def _memory_info(device=None):
    return allocator.total - CONTEXT_BYTES - allocator.allocated, allocator.total


def resize(gib):
    allocator.total = allocator.limit = int(gib * 2**30)


def install(gib=80):
    """Installs the stand-in in this thread and every later one. It needs Triton's interpreter."""
    resize(gib)
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        _lazy_init=lambda: None,
        current_device=lambda: 0,
        current_stream=_current_stream,
        default_stream=lambda device=None: _DEFAULT_STREAM,
        device_count=lambda: 1,
        empty_cache=lambda: None,
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: NAME,
        get_device_properties=lambda device=None: SimpleNamespace(
            name=NAME, total_memory=allocator.total, major=9, minor=0, multi_processor_count=4
        ),
        init=lambda: None,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        max_memory_allocated=lambda device=None: allocator.peak,
        mem_get_info=_memory_info,
        memory_allocated=lambda device=None: allocator.allocated,
        memory_reserved=lambda device=None: allocator.allocated,
        reset_peak_memory_stats=lambda device=None: allocator.reset_peak(),
        set_per_process_memory_fraction=_set_memory_fraction,
        stream=lambda stream: stream or nullcontext(),
        synchronize=lambda device=None: record(SYNC),
    )
    torch.Tensor.pin_memory = lambda tensor: pin(tensor.clone())
    torch.Tensor.is_pinned = is_pinned
    _launch_kernels_on_host_data()
    _enter_mode_in_every_thread()


def _launch_kernels_on_host_data():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def checked(self, *args, **options):
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_cuda for leaf in tree_leaves(args)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        # The interpreter leaves its arguments in reference cycles, which would count as memory in
        # use. With the collector off they stay in its youngest generation, which is quick to free.
        gc.disable()
        try:
            with _disable_current_modes():
                return run(self, *tree_map(on_host, args), **options)
        finally:
            gc.collect(0)
            gc.enable()

    InterpretedFunction.run = checked


def _enter_mode_in_every_thread():
    def enter():
        torch._C._set_only_lift_cpu_tensors(True)  # Or torch.tensor would ask the real driver.
        Mode().__enter__()

    def run_in_mode(self):
        enter()
        run(self)

    run, threading.Thread.run = threading.Thread.run, run_in_mode
    enter()
