"""Counts the bytes that tensors hold on the stand-in, and knows which host tensors are pinned."""

import threading
import weakref

import torch

CONTEXT_BYTES = 400 * 2**20


class Allocator:
    """Counts allocated bytes against a limit. It keeps no free blocks, so it never fragments."""

    def __init__(self):
        self.total = self.limit = self.allocated = self.peak = 0
        self._storages = weakref.WeakSet()
        self._lock = threading.RLock()  # A collection may free a tensor while it is held.

    def take(self, host):
        storage = host.untyped_storage()
        with self._lock:
            if storage in self._storages:
                return
            size = storage.nbytes()
            if self.allocated + size > min(self.limit, self.total - CONTEXT_BYTES):
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self._storages.add(storage)
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._release, size)

    def _release(self, size):
        with self._lock:
            self.allocated -= size

    def reset_peak(self):
        self.peak = self.allocated


allocator = Allocator()
_pinned = weakref.WeakSet()


def pin(host):
    _pinned.add(host.untyped_storage())
    return host


def is_pinned(tensor):
    return not tensor.is_cuda and tensor.untyped_storage() in _pinned
