"""Tensors that say "cuda" and hold CPU data, and CUDA's rules for mixing them with others."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.cuda_stand_in.events import SYNC, TO_DEVICE, TO_HOST, record
from tests.support.cuda_stand_in.memory import allocator, is_pinned, pin

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)

_CASTS = {aten.to.dtype_layout, aten.to.device, aten.to.other, aten.to.dtype}
_INDEX_PUTS = {aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
# Their result, or its shape, is needed on the host.
_SYNCS = {
    aten._local_scalar_dense.default,
    aten.allclose.default,
    aten.equal.default,
    aten.is_nonzero.default,
    aten.item.default,
    aten.nonzero.default,
}


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        allocator.take(host)
        with torch.inference_mode(False):
            made = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
            )
        made.host = host
        return made

    def __repr__(self):
        return f"OnCuda({self.host})"

    def tolist(self):
        record(SYNC)
        return self.host.tolist()

    def numpy(self, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __array__(self, *arguments, **options):
        return self.numpy()

    def data_ptr(self):
        return self.host.data_ptr()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


class Mode(TorchDispatchMode):
    """Catches the operations that name the device and have no tensor on it yet."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def on_host(value):
    return value.host if isinstance(value, OnCuda) else value


def _dispatch(op, args, kwargs):
    if op in _CASTS:
        with Mode():
            return op.decompose(*args, **kwargs)
    if kwargs.get("pin_memory"):
        return pin(_dispatch(op, args, kwargs | {"pin_memory": False}))
    if op is aten.histc.default and args[0].is_cuda and not args[0].is_floating_point():
        with Mode():  # Only CUDA's takes integers.
            return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_cuda = any(isinstance(tensor, OnCuda) for tensor in tensors)
    device = kwargs.get("device")
    to_cuda = from_cuda if device is None else torch.device(device).type == "cuda"
    if not (from_cuda or to_cuda):
        return op(*args, **kwargs)

    if op is aten.copy_.default:
        to_cuda = isinstance(args[0], OnCuda)
        _record_copy(args[1], to_cuda, args[2:] == (True,), args[0])
    elif op is aten._to_copy.default:
        _record_copy(args[0], to_cuda, kwargs.get("non_blocking"))
    elif from_cuda:
        _check_devices(op, args, tensors)
    if op in _SYNCS:
        record(SYNC)

    changed = {id(on_host(tensor)): tensor for tensor in tensors if op._schema.is_mutable}
    args, kwargs = tree_map(on_host, (args, kwargs))
    if device is not None and to_cuda:
        kwargs["device"] = torch.device("cpu")

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in changed:
            return changed[id(value)]
        return OnCuda(value) if to_cuda else value

    return tree_map(wrap, op(*args, **kwargs))


def _record_copy(source, to_cuda, non_blocking, target=None):
    if to_cuda == isinstance(source, OnCuda):
        return
    # Only pinned memory is copied while the thread goes on. torch pins a target that it makes.
    host = source if to_cuda else target
    overlaps = non_blocking and (host is None or is_pinned(host))
    record(TO_DEVICE if to_cuda else TO_HOST, source.nbytes, blocking=not overlaps)


def _check_devices(op, args, tensors):
    """Indices, and tensors of one number, may stay on the host. Nothing else may."""
    if op is aten.index.Tensor or op in _INDEX_PUTS:
        if not isinstance(args[0], OnCuda):
            raise RuntimeError(f"{op}: a CPU tensor is indexed from cuda:0")
        tensors = args[2:3]
    if any(not isinstance(tensor, OnCuda) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
