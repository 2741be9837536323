"""The few calls to NVIDIA's driver that decoding needs. They need neither torch nor a toolkit."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from telecine_media.errors import UserFacingError

_CUDA, _NVCUVID = "libcuda.so.1", "libnvcuvid.so.1"

# From cuda.h.
_DEVICE = 0  # CUDA_VISIBLE_DEVICES decides which card that is.
_MULTIPROCESSOR_COUNT, _THREADS_PER_MULTIPROCESSOR = 16, 39
_SCHEDULE_BLOCKING_SYNC = 4
_STREAM_NON_BLOCKING = 1
_IPC_LAZY_PEER_ACCESS = 1
_DEVICE_MEMORY = 2
# From cuviddec.h.
_CODECS = {"h264": 4, "hevc": 8, "vp9": 10, "av1": 11}
_CHROMA_420 = 1
_IN_PROGRESS, _DAMAGED = 1, (8, 9)


class DeviceError(UserFacingError):
    """The driver failed a call. The process's context may be unusable from then on."""


class _IpcHandle(ctypes.Structure):
    _fields_ = (("data", c_ubyte * 64),)


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Copy2D(ctypes.Structure):
    _fields_ = ("source", _CopyEnd), ("target", _CopyEnd), ("width", c_size_t), ("rows", c_size_t)


class _DecoderCaps(ctypes.Structure):
    _fields_ = (
        ("codec", c_int),
        ("chroma_format", c_int),
        ("extra_bits", c_uint),
        ("reserved", c_uint * 3),
        ("is_supported", c_ubyte),
        ("engines", c_ubyte),
        ("rest", c_ubyte * 62),
    )


class _DecodeStatus(ctypes.Structure):
    _fields_ = ("status", c_int), ("reserved", c_uint * 31), ("pointers", c_void_p * 8)


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def _call(function: str, *arguments: Any) -> None:
    library = _library(_NVCUVID if function.startswith("cuvid") else _CUDA)
    if error := getattr(library, function)(*arguments):
        name = c_char_p()
        _library(_CUDA).cuGetErrorName(error, byref(name))
        raise DeviceError(f"{function} failed: {name.value.decode() if name.value else error}")


def has_nvdec_driver() -> bool:
    try:
        _library(_NVCUVID)
    except OSError:
        return False
    return True


def sleep_while_waiting() -> None:
    """Makes threads sleep while they wait for the GPU. By default they spin, and waste a core."""
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxSetFlags_v2", _DEVICE, _SCHEDULE_BLOCKING_SYNC)


@cache
def _primary_context() -> c_void_p:
    _call("cuInit", 0)
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _DEVICE)
    return context


def use_context() -> None:
    """Gives this thread the process's one context, which torch, DALI and decord also use."""
    _call("cuCtxSetCurrent", _primary_context())


def check_context() -> None:
    """Raises the error that has left the context unusable, if there is one."""
    _call("cuCtxSynchronize")


def resident_threads() -> int:
    counts = c_int(), c_int()
    _call("cuDeviceGetAttribute", byref(counts[0]), _MULTIPROCESSOR_COUNT, _DEVICE)
    _call("cuDeviceGetAttribute", byref(counts[1]), _THREADS_PER_MULTIPROCESSOR, _DEVICE)
    return counts[0].value * counts[1].value


def nvdec_engines() -> dict[str, int]:
    """The number of engines for each codec that the card decodes in 8-bit 4:2:0."""
    engines = {}
    for name, codec in _CODECS.items():
        caps = _DecoderCaps(codec, _CHROMA_420)
        _call("cuvidGetDecoderCaps", byref(caps))
        if caps.is_supported:
            engines[name] = max(caps.engines, 1)
    return engines


def is_damaged(decoder: int, surface: int) -> bool | None:
    """Whether NVDEC met an error in the surface's picture. None while it is being decoded."""
    result = _DecodeStatus()
    _call("cuvidGetDecodeStatus", c_void_p(decoder), surface, byref(result))
    return None if result.status == _IN_PROGRESS else result.status in _DAMAGED


def new_stream() -> int:
    """Creates a stream that does not wait for the default one."""
    stream = c_uint64()
    _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
    return stream.value


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def allocate(nbytes: int) -> int:
    address = c_uint64()
    _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    return address.value


def free(address: int) -> None:
    _call("cuMemFree_v2", c_uint64(address))


def export_memory(address: int) -> bytes:
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", byref(handle), c_uint64(address))
    return bytes(handle)


def import_memory(handle: bytes) -> int:
    by_value = _IpcHandle.from_buffer_copy(handle)
    address = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(address), by_value, _IPC_LAZY_PEER_ACCESS)
    return address.value


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    """Queues a copy. Either address may be of device memory or of pinned host memory."""
    _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), c_void_p(stream))


def copy_rows(target: int, source: int, pitch: int, width: int, rows: int, stream: int) -> None:
    """Queues a copy of rows that lie `pitch` bytes apart on the device, packing them tightly."""
    ends = (
        _CopyEnd(memory_type=_DEVICE_MEMORY, device=address, pitch=step)
        for address, step in ((source, pitch), (target, width))
    )
    _call("cuMemcpy2DAsync_v2", byref(_Copy2D(*ends, width, rows)), c_void_p(stream))
