"""Motifs of one operator each: those that are folded, inferred or spelled out, but that few rules match."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tests.soak.builder import Builder, Value
from tests.soak.network_motifs import rows
from tests.soak.tensor_motifs import partner, unary

NARROW_TYPES = (
    *[TensorProto.BFLOAT16] * 4,
    *[TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ],
    *[TensorProto.INT4, TensorProto.UINT4],
)


def _bounded(g: Builder, x: Value, low: float, high: float) -> Value:
    g.keep_feeds(lambda feed: np.all((low <= x.arrays[feed]) & (x.arrays[feed] <= high)))
    return x


def _filled(g: Builder, x: Value) -> Value:
    g.keep_feeds(lambda feed: x.arrays[feed].size)
    return x


def function(g: Builder) -> Value:
    x = g.tensor("f")
    op = g.choose(*"Exp Cos Atan Asinh Softplus Softsign Mish HardSwish Swish Selu Celu LeakyRelu HardSigmoid".split())  # noqa: SIM905
    how = g.choose("plain", "plain", "plain", "Gelu", "root", "step", "Mean")
    if how == "Gelu":
        return g.op(how, x, approximate=g.choose(None, "tanh"))
    if how == "root":
        return g.op(g.choose("Sqrt", "Log", "Reciprocal"), g.op("Add", g.op("Abs", x), 1))
    if how == "step":
        g.require(x.exact)
        return g.op(g.choose("Shrink", "ThresholdedRelu", "IsNaN", "IsInf", "Hardmax"), x)
    if how == "Mean":
        return g.op(g.choose("Mean", "Sum", "Max"), x, *(partner(g, x) for _ in range(g.choose(0, 1, 2))))
    return g.op(op, x, alpha=g.choose(None, 0.5) if op.endswith(("lu", "Sigmoid")) or op == "Swish" else None)


def bits(g: Builder) -> Value:
    x = g.tensor("iu")
    op = g.choose("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", "Mod", "Mod")
    if op == "BitShift":
        return g.op(op, x, g.choose(0, 1, 7), direction=g.choose("LEFT", "RIGHT"))
    if op == "Mod":
        return g.op(op, x, g.choose(1, 2, 3, -3), fmod=g.choose(0, 1))
    return g.op(op, x, *[partner(g, x)] * (op != "BitwiseNot"))


def along_axis(g: Builder) -> Value:
    x = _filled(g, g.tensor("fi", range(1, 6)))
    axis, op = g.axis(x.rank), g.choose("CumSum", "LogSoftmax", "Reduce", "Reduce", "Arg", "TopK", "Unique")
    if op == "CumSum":
        return g.op(op, x, g.constant(axis), exclusive=g.choose(0, 1), reverse=g.choose(0, 1))
    if op == "Reduce":
        name = op + g.choose("L1", "LogSumExp", "Sum", "Max", "Mean")
        g.require(x.dtype.kind == "f" or name != "ReduceLogSumExp")
        if g.chance(0.2):
            return g.op(name, x, noop_with_empty_axes=1)
        return g.op(name, x, axes=g.axes(x.rank), keepdims=g.choose(0, 1))
    if op == "LogSoftmax":
        return g.op(op, _bounded(g, x, -300, 300), axis=axis)
    g.require(x.exact)
    if op == "Arg":
        g.keep_feeds(lambda feed: x.arrays[feed].shape[axis])
        return g.op(g.choose("ArgMax", "ArgMin"), x, axis=axis, select_last_index=g.choose(None, 1))
    if op == "TopK":
        return g.choose(*g.multi(op, 2, x, [g.choose(1, 2)], axis=axis, largest=g.choose(None, 0)))
    return g.choose(*g.multi(op, g.choose(1, 2, 4), x, axis=g.choose(None, axis)))


def by_index(g: Builder) -> Value:
    x = _filled(g, g.tensor(ranks=range(1, 5)))
    axis, op = g.axis(x.rank), g.choose("GatherElements", "ScatterElements", "OneHot", "Compress", "EyeLike", "Pad")
    shape = [1 if index == axis % x.rank or not x.is_fixed(index) else n for index, n in enumerate(x.shape)]
    indices = g.constant(g.numpy.integers(-1, 1, shape), g.choose(np.int64, np.int32))
    if op == "ScatterElements":
        reduction = g.choose(None, None, "add", "mul", "max")
        return g.op(op, x, indices, g.weight(shape, x.dtype), axis=axis, reduction=reduction)
    if op == "OneHot":
        return g.op(op, g.tensor("i"), g.constant(3), g.weight([2], g.choose(g.float, np.int64)), axis=g.choose(0, -1))
    if op == "Compress":
        return g.op(op, x, g.weight([g.choose(1, 2)], np.bool_), axis=g.choose(None, axis))
    if op == "EyeLike":
        return g.op(op, x, k=g.choose(0, 1, -1), dtype=g.choose(None, 1, 7))
    if op == "Pad":
        return g.op(op, x, [g.choose(0, 1), g.choose(0, 1)], axes=[axis], mode=g.choose("constant", "edge", "wrap"))
    return g.op(op, x, indices, axis=axis)


def image(g: Builder) -> Value:
    x = _filled(g, g.input(["A", 4, *g.choose([4, 6], ["B", 4], ["B", "C"])]))
    op = g.choose("DepthToSpace", "SpaceToDepth", "Global", "Instance", "Group", "MaxPool", "LpPool", "LRN")
    if op.count("Space"):
        return g.op(op, x, blocksize=2, mode=g.choose(None, "CRD") if op == "DepthToSpace" else None)
    if op == "Global":
        return g.op(op + g.choose("AveragePool", "MaxPool"), x)
    if op in ("Instance", "Group"):
        g.keep_feeds(lambda feed: np.all(x.arrays[feed].std((2, 3)) > 0.4))
        count = 2 if op == "Group" and g.opset < 21 else 4
        parameters = [g.weight([count], x.dtype) for _ in range(2)]
        return g.op(op + "Normalization", x, *parameters, num_groups=2 if op == "Group" else None)
    if op == "LRN":
        return g.op(op, x, size=3)
    options: dict[str, Any] = {"kernel_shape": [g.choose(1, 2)] * 2, "strides": g.choose(None, [2, 2])}
    g.keep_feeds(lambda feed: min(x.arrays[feed].shape[2:]) > 1)
    return g.choose(*g.multi(op, 2 if op == "MaxPool" else 1, x, ceil_mode=g.usually(None, 1), **options))


def recurrence(g: Builder) -> Value:
    x = _filled(g, g.input(["B", "A", 3]))
    op, gates, outputs = g.choose(("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = g.choose("forward", "reverse", "bidirectional")
    weights = [g.weight([1 + (direction == "bidirectional"), 2 * gates, n], x.dtype) for n in (3, 2)]
    return g.choose(*g.multi(op, outputs, x, *weights, hidden_size=2, direction=direction))


def integer_product(g: Builder) -> Value:
    x = g.input([*g.choose(["A"], ["A", "B"]), 4], np.uint8)
    product = g.op(
        "MatMulInteger",
        _filled(g, x),
        g.weight([4, 3], g.choose(np.int8, np.uint8)),
        g.choose(None, g.constant(2, np.uint8)),
    )
    return g.op("Mul", g.op("Cast", product, to=1), 0.125)


def quantized_weight(g: Builder) -> Value:
    x, dtype, per_channel = _filled(g, rows(g)), g.choose(np.int8, np.uint8), g.chance(0.5)
    scale = g.constant([0.125, 0.25] if per_channel else 0.125, x.dtype)
    zero = g.choose(None, g.weight(scale.shape, dtype))
    weight = g.op("DequantizeLinear", g.weight([x.shape[-1], 2], dtype), scale, zero, axis=1 if per_channel else None)
    return g.op("MatMul", x, weight)


def narrow_type(g: Builder) -> Value:
    """Goes through a type that numpy lacks."""
    x, dtype = g.tensor("fiu", exact=True), g.choose(*NARROW_TYPES)
    if dtype in (TensorProto.INT4, TensorProto.UINT4):  # Releases differ on how floats are rounded to these.
        g.require(x.dtype.kind != "f")
    _bounded(g, x, -200, 200)
    names, nodes = [x.name], []
    for op in ["Cast", *g.random.choices(["Cast", "Identity", "Transpose", "Transpose"], k=g.choose(0, 1, 2))]:
        names.append(g.hidden_value(dtype))
        nodes.append(helper.make_node(op, names[-2:-1], names[-1:], to=dtype if op == "Cast" else None))
    to = helper.np_dtype_to_tensor_dtype(x.dtype if x.dtype.kind == "f" else np.dtype(g.float))
    return g.add(helper.make_node("Cast", names[-1:], [], to=to), after=nodes)[0]


def fused(g: Builder) -> Value:
    """An operator that is fused already, and must be spelled out for some targets."""
    x = _filled(g, rows(g, range(2, 4)))
    n = x.shape[-1]
    op = g.choose("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "FusedMatMul", "Skip", "SkipSimplified", "RMS")
    if op == "RMS":
        return g.op("RMSNormalization", _bounded(g, x, -300, 300), g.weight([n], x.dtype), epsilon=0.1)
    if op.startswith("Skip"):
        operands = [unary(g, x), *(g.weight([n], x.dtype) for _ in range(g.choose(1, 2)))]
        _bounded(g, x, -4, 4)
        g.require(operands[0].dtype == x.dtype)
        return g.contrib(op + "LayerNormalization", x, *operands, epsilon=0.1)
    if op == "FusedMatMul":
        transposed = g.choose(0, 1)
        return g.contrib(op, x, g.weight([2, n] if transposed else [n, 2], x.dtype), transB=transposed, alpha=0.5)
    has_bias = op == "BiasGelu" or (op == "FastGelu" and g.chance(0.5))
    return g.contrib(op, x, *[g.weight([n], x.dtype)] * has_bias)


def standard_attention(g: Builder) -> Value:
    g.require(g.opset >= 23)
    heads = g.choose(1, 2, 4)
    kv_heads = math.gcd(heads, g.choose(1, 2, 4))
    q = _filled(g, g.input(["A", heads, "B", 4]))
    k, v = (g.input(["A", kv_heads, "B", 4]) for _ in range(2))
    if g.chance(0.3):
        q = g.op("RotaryEmbedding", q, *(g.input(["A", "B", 2]) for _ in range(2)), interleaved=g.choose(0, 1))
    if kv_heads < heads and g.chance(0.5):
        repeats, target = [1, 1, heads // kv_heads, 1, 1], [0, heads, -1, 4]
        k, v = (g.op("Reshape", g.op("Expand", g.op("Unsqueeze", y, axes=[2]), repeats), target) for y in (k, v))
    mask = g.choose(None, g.input(g.choose(["B", "B"], ["A", 1, "B", "B"])))
    return g.op("Attention", q, k, v, mask, is_causal=g.choose(0, 1), scale=g.choose(None, 0.25))


OPERATOR_MOTIFS = (
    *[function, bits, along_axis, by_index, image, recurrence, integer_product, quantized_weight, narrow_type],
    *[fused, standard_attention],
)
