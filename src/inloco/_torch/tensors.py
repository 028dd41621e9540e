"""PyTorch's tensors as arrays on the same memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from inloco._base import dtypes
from inloco._base.dtypes import Array, DType
from inloco._base.errors import ArgumentError, UnsupportedError

_TYPE_NAMES = {
    getattr(torch, name): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64"),
    )
}


def element_type(dtype: Any) -> DType:
    if dtype not in _TYPE_NAMES:
        raise UnsupportedError(f"{dtype} is not supported")
    return dtypes.as_dtype(_TYPE_NAMES[dtype])


def why_foreign(tensor: Any) -> str | None:
    """Why our kernels cannot read or write such a tensor."""
    if tensor.device.type != "cpu":
        return f"tensors on {tensor.device.type} are not supported"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse and nested tensors are not supported"
    if tensor.dtype not in _TYPE_NAMES:
        return f"{tensor.dtype} is not supported"
    return "lazily negated tensors are not supported" if tensor.is_neg() else None


def in_memory(tensor: Any) -> Any:
    """Autograd may pass a gradient whose zeros or whose negation are only a flag."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.resolve_neg()


def check_memory(tensors: Iterable[Any]) -> None:
    for each in tensors:
        if each.numel() and not each.data_ptr():
            raise ArgumentError(f"a tensor of shape {tuple(each.shape)} has no memory")


class _Memory:
    """`Tensor.numpy` would make the storage unresizable for good, and has no bfloat16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, itemsize = tensor, tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or 1, False),
            "typestr": f"V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * itemsize for stride in tensor.stride()]),
        }


def as_array(tensor: Any) -> Array:
    """It keeps the tensor alive."""
    array: Array = np.asarray(_Memory(tensor)).view(element_type(tensor.dtype))
    return array
