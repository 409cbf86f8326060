"""Between numpy's arrays and tensors. Imported on first use, since optimizing a file needs no numpy."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._core import Tensor
from .errors import EditError

_SAME_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 complex64 complex128"
_DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in _SAME_NAMES.split()},
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "float8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "float8e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "float8e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def as_array(tensor: Tensor) -> NDArray:
    """A read-only view. Types narrower than a byte stay packed, as a flat array of uint8."""
    if tensor.dtype == "string":
        return np.array(tensor.strings(), dtype=object).reshape(tensor.dims)
    if tensor.dtype not in _DTYPES:
        return tensor.view()
    return tensor.view().view(_DTYPES[tensor.dtype]).reshape(tensor.dims)


def as_tensor(values: ArrayLike, *, share: bool = False) -> Tensor:
    """Copies an array that its owner could go on to change, unless told to `share` its memory."""
    array = np.asarray(values)
    if array.dtype.kind in "OSU" and all(isinstance(element, str | bytes) for element in array.flat):
        strings = [e.encode(errors="surrogateescape") if isinstance(e, str) else bytes(e) for e in array.flat]
        return Tensor.of_strings(array.shape, strings)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype not in _NAMES:
        raise EditError(f"an array of {array.dtype} cannot be a weight. Use one of: {', '.join(map(str, _NAMES))}")
    if array.flags.writeable and not share:
        array = array.astype(dtype, order="C")
    flat = np.require(array, dtype, ["C", "A"]).reshape(-1)
    return Tensor.of_bytes(_NAMES[dtype], array.shape, flat.view(np.uint8))


def of_bytes(data: bytes) -> Tensor:
    return as_tensor(np.frombuffer(data, np.uint8))


def as_attribute(value: object) -> object:
    """Leaves only Python's own types and tensors."""
    if isinstance(value, np.ndarray):
        return as_tensor(value)
    if isinstance(value, list | tuple):
        return [as_attribute(element) for element in value]
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, bool) else value
