"""How the process that runs the language model shows that it is making progress."""

import mmap
import os
import secrets
from contextlib import suppress
from pathlib import Path

import torch

from telecine_media.memfd import memfd_create

_SIZE = 8


class Heartbeat:
    """A counter in shared memory. Another process of this user can open it by its `address`."""

    def __init__(self, descriptor: int, address: str) -> None:
        self._counter = memoryview(mmap.mmap(descriptor, _SIZE)).cast("Q")
        self.address = address

    @classmethod
    def create(cls) -> "Heartbeat":
        name = f"telecine-heartbeat-{secrets.token_hex(8)}"
        descriptor = memfd_create(name)
        os.ftruncate(descriptor, _SIZE)
        return cls(descriptor, f"{name} /proc/{os.getpid()}/fd/{descriptor}")

    @classmethod
    def open(cls, address: str) -> "Heartbeat":
        """On another host the address names no heartbeat, and the result is a private one."""
        name, _, path = address.partition(" ")
        with suppress(OSError):
            if name in str(Path(path).readlink()):
                with Path(path).open("r+b") as file:
                    return cls(file.fileno(), address)
        return cls.create()

    @property
    def count(self) -> int:
        return self._counter[0]

    def beat(self, *_: object) -> None:
        self._counter[0] += 1

    def beat_after_layers(self, model: torch.nn.Module) -> None:
        """For a model that is not compiled. On a CPU, one step of a prefill can take minutes."""
        for module in model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_hook(self.beat)
