"""Compares the shapes that ortopt declares with those that values really have."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

FIRST_NOT_IN_NUMPY = onnx.TensorProto.BFLOAT16
FUNCTIONS = {"min": min, "max": max, "floordiv": lambda a, b: a // b, "broadcast": lambda a, b: b if a == 1 else a}


class Sizes:
    """The sizes behind dimension names in one run. A name that is a formula of other names must have its value."""

    def __init__(self) -> None:
        self.known: dict[str, int] = {}

    def bind_inputs(self, graph: onnx.GraphProto, feed: Mapping[str, Any]) -> None:
        for value in graph.input:
            if value.name in feed and value.type.HasField("tensor_type"):
                for dim, size in zip(value.type.tensor_type.shape.dim, np.shape(feed[value.name]), strict=False):
                    self.known[dim.dim_param] = size

    def _expected(self, dim: onnx.TensorShapeProto.Dimension, actual: int) -> int:
        if dim.HasField("dim_value"):
            return dim.dim_value
        name = dim.dim_param
        if name not in self.known and re.fullmatch(r"[\w ()*,+-]+", name):
            words = set(re.findall(r"[A-Za-z_]\w*", name)) - set(FUNCTIONS)
            if words <= self.known.keys():
                return int(eval(name, {"__builtins__": {}, **FUNCTIONS}, self.known))
        return self.known.setdefault(name, actual) if name else actual

    def complaint(self, declared: onnx.ValueInfoProto, actual: Any) -> str:
        """Empty if the value is as declared."""
        tensor = declared.type.tensor_type
        if not isinstance(actual, np.ndarray) or not tensor.elem_type:
            return ""
        dtype = (
            onnx.TensorProto.STRING if actual.dtype.kind in "OU" else onnx.helper.np_dtype_to_tensor_dtype(actual.dtype)
        )
        dims = tensor.shape.dim
        fits = len(dims) == actual.ndim and all(
            self._expected(d, n) == n for d, n in zip(dims, actual.shape, strict=True)
        )
        if dtype == tensor.elem_type and (fits or not tensor.HasField("shape")):
            return ""
        return f"{onnx.helper.printable_value_info(declared)} is {actual.dtype}{list(actual.shape)}"


def with_all_values_as_outputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that returns the main graph's values, if numpy has their types, and declares nothing about them."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.value_info[:], exposed.graph.output[:]
    hidden = {value.name for value in model.graph.value_info if value.type.tensor_type.elem_type >= FIRST_NOT_IN_NUMPY}
    names = (name for node in model.graph.node for name in node.output if name and name not in hidden)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed


def wrong_shapes(inferred: onnx.ModelProto, feed: Mapping[str, Any], values: Mapping[str, Any]) -> list[str]:
    """`values` comes from running the model on `feed` with all values as outputs."""
    sizes = Sizes()
    sizes.bind_inputs(inferred.graph, feed)
    declarations = [value for value in inferred.graph.value_info if value.name in values]
    return [complaint for value in declarations if (complaint := sizes.complaint(value, values[value.name]))]
