"""Motifs of neural networks, in the spellings that exporters use and in near misses of them."""

import math
from typing import Any

import numpy as np

from tests.soak.builder import Builder, Value
from tests.soak.tensor_motifs import END, binary, join, partner, scalar_size, size, transpose, unary


def product(g: Builder, *factors: Any) -> Value:
    """In any order and grouping. Numbers become constants."""
    return _combine(g, "Mul", list(factors))


def total(g: Builder, *terms: Any) -> Value:
    return _combine(g, "Add", list(terms))


def _combine(g: Builder, op: str, operands: list[Any]) -> Value:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    values = [
        v if isinstance(v, Value) else g.constant(np.full(g.usually((), (1,), (1, 1, 1)), v), dtype) for v in operands
    ]
    while len(values) > 1:
        g.random.shuffle(values)
        values.append(g.op(op, values.pop(), values.pop()))
    return values[0]


def rows(g: Builder, ranks: range = range(2, 5)) -> Value:
    """A float tensor whose last size is fixed."""
    x = g.tensor("f", ranks)
    return x if x.is_fixed(-1) and x.shape[-1] > 1 else g.input(g.choose(["A", "B", 4], ["B", 4]))


def affine(g: Builder, x: Value, axis: int) -> Value:
    """Scales and shifts, usually along `axis`."""
    for _ in range(g.choose(0, 1, 1, 2, 3)):
        n = x.shape[axis]
        op = g.choose("Mul", "Add", "Add", "Sub", "Div", "BatchNormalization")
        if op == "BatchNormalization":
            g.require(x.rank > 1)
            variance = g.constant(g.numpy.uniform(0.5, 2, x.shape[1]), x.dtype)
            x = g.op(op, x, *(g.weight([x.shape[1]], x.dtype) for _ in range(3)), variance, epsilon=g.choose(None, 0.1))
            continue
        shape = g.usually([n] + [1] * (x.rank - 1 - axis % x.rank), [], [1], [x.shape[-1]], [1] * (x.rank + 1))
        operand = g.constant(g.numpy.uniform(0.5, 2, shape) * g.choose(1, -1), x.dtype)
        x = g.op(op, operand, x) if op != "Div" and g.chance(0.3) else g.op(op, x, operand)
    return x


def linear(g: Builder) -> Value:
    x = affine(g, rows(g, range(1, 5)), -1) if g.chance(0.3) else rows(g, range(1, 5))
    if x.rank > 2 and g.chance(0.2):
        x = g.op("Transpose", x, perm=[*range(1, x.rank - 1), 0, x.rank - 1])
    k, n = x.shape[-1], g.choose(1, 2, 4, 6)
    if x.rank == 2 and g.chance(0.5):
        trans_a, trans_b = g.usually(0, 1), g.choose(0, 1)
        bias = g.choose(None, g.weight(g.usually([n], [], [1, n], [1]), x.dtype, g.usually(0.25, 0)))
        a, b = g.op("Transpose", x) if trans_a else x, g.weight([n, k] if trans_b else [k, n], x.dtype)
        y = g.op(
            "Gemm",
            a,
            b,
            bias,
            transA=trans_a,
            transB=trans_b,
            alpha=g.usually(None, 0.5),
            beta=g.usually(None, 2.0, 0.0),
        )
    elif g.chance(0.2):
        y = g.op("MatMul", x, g.op("Transpose", g.weight([n, k], x.dtype)))
    else:
        y = g.op("MatMul", x, g.weight(g.usually([k, n], [k], [1, k, n], [2, k, n]), x.dtype))
    return affine(g, y, -1) if y.rank else y


def contraction(g: Builder) -> Value:
    x = g.tensor("f", range(2, 5))
    y = unary(g, x)
    g.keep_feeds(lambda feed: x.arrays[feed].shape[-1] and x.arrays[feed].shape[-2])
    if g.chance(0.4):
        equation = g.choose("...ik,...jk->...ij", "...ki,...kj->...ji", "...ij,...ij->...i", "...ij->...ji", "...ji")
        g.keep_feeds(lambda feed: x.arrays[feed].size)
        return g.op(
            "Einsum",
            *[x, y][: equation.count(",") + 1],
            equation=equation.replace("...", g.choose("...", "ab"[: x.rank - 2])),
        )
    y = g.op("Transpose", y, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) if g.chance(0.9) else transpose(g, y)
    operands = [product(g, v, 0.5) if g.chance(0.3) else v for v in g.random.sample([x, y], 2)]
    z = g.op("MatMul", *operands)
    return binary(g, z) if g.chance(0.5) else z


def window(g: Builder) -> Value:
    """A convolution or pool, with what may be folded into it."""
    x = g.tensor("f", (3, 4))
    if not x.is_fixed(1) or g.chance(0.5):
        x = g.input(["A", g.choose(2, 4), *g.choose([5, 6], [7], ["B", 4], ["B", "C"], ["C"])])
    count, channels = x.rank - 2, x.shape[1]
    if g.chance(0.3):
        x = affine(g, x, 1)
    g.keep_feeds(lambda feed: all(x.arrays[feed].shape[1:]) and np.isfinite(x.arrays[feed]).all())
    if g.chance(0.4):
        sides = [[0, 0] + [g.usually(g.choose(0, 1), 2) for _ in range(count)] for _ in range(2)]
        x = g.op("Pad", x, sides[0] + sides[1], g.usually(None, 0, 1, -math.inf), mode=g.usually("constant", "edge"))
    kernel = [g.choose(1, 1, 2, 3) for _ in range(count)]
    common: dict[str, Any] = {"strides": g.choose(None, [g.choose(1, 2) for _ in kernel])}
    if g.chance(0.15):
        common["auto_pad"] = g.choose("VALID", "SAME_UPPER", "SAME_LOWER")
    elif g.chance(0.5):
        common["pads"] = [g.random.randrange(n) for n in kernel * 2]
    op = g.choose("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")
    if op.endswith("Pool"):
        padding_counts = g.choose(0, 1) if op == "AveragePool" else None
        y = g.op(op, x, kernel_shape=kernel, ceil_mode=g.usually(0, 1), count_include_pad=padding_counts, **common)
        g.keep_feeds(lambda feed: np.all(y.arrays[feed] > -9000))  # The runtime's maximum is never -inf.
        return y
    group = g.choose(1, 1, math.gcd(channels, 2), channels)
    outputs = group * g.choose(1, 2)
    shape = [outputs, channels // group] if op == "Conv" else [channels, outputs // group]
    bias = g.choose(None, g.weight([outputs], x.dtype, g.usually(0.25, 0)))
    dilations = g.usually(None, [2] * count)
    return affine(
        g, g.op(op, x, g.weight(shape + kernel, x.dtype), bias, group=group, dilations=dilations, **common), 1
    )


def resize(g: Builder) -> Value:
    x = g.tensor("f", (4,))
    g.keep_feeds(lambda feed: x.arrays[feed].size)
    nothing = g.constant([], np.float32)
    mode = {
        "mode": g.choose("nearest", "linear"),
        "coordinate_transformation_mode": g.choose(None, "asymmetric", "align_corners"),
    }
    if g.chance(0.5):
        return g.op(
            "Resize", x, nothing, g.constant([1, 1, g.choose(1, 2, 0.5, 1.2), g.choose(1, 1, 1.5)], np.float32), **mode
        )
    sizes = join(g, size(g, x, 0), size(g, x, 1), size(g, x, g.choose(2, 3)), size(g, x, 3))
    return g.op("Resize", x, nothing, nothing if g.opset < 13 else None, sizes, **mode)


def activation(g: Builder) -> Value:
    x = g.tensor("f")
    if g.chance(0.3):
        x = total(g, x, partner(g, x))
    how = g.choose("erf", "erf", "tanh", "tanh", "sigmoid", "hard")
    outer = g.usually(x, unary(g, x))
    if how == "sigmoid":
        return product(g, outer, g.op("Sigmoid", g.choose(x, product(g, x, 1.702))))
    if how == "hard":
        gate = g.op("Clip", total(g, x, g.usually(3, 2)), min=0, max=g.usually(6, 5))
        return g.op("Div", product(g, outer, gate), 6) if g.chance(0.5) else product(g, outer, g.op("Div", gate, 6))
    if how == "erf":
        root = g.usually(math.sqrt(2), 1.5, 1.4)
        gate = g.op("Erf", g.op("Div", x, root) if g.chance(0.5) else product(g, x, 1 / root))
    else:
        cube = g.op("Pow", x, g.usually(3, 2)) if g.chance(0.5) else product(g, x, x, x)
        gate = g.op("Tanh", product(g, total(g, x, product(g, cube, g.usually(0.044715, 0.1))), math.sqrt(2 / math.pi)))
    return product(g, outer, g.usually(0.5, 0.6, 1), total(g, gate, g.usually(1, 2)))


def norm(g: Builder) -> Value:
    x = rows(g, g.choose(range(2, 5), range(3, 4)))
    if g.chance(0.4):
        x = total(g, x, g.usually(unary(g, x), partner(g, x)), *[g.weight(x.shape[-1:], x.dtype)] * g.choose(0, 1))
    narrow = x.dtype == np.float16 and g.chance(0.7)
    if narrow:
        x = g.op("Cast", x, to=1)
    axes = g.usually([-1], [x.rank - 1], [-2, -1], [0], [-2])
    # Where the variance is small beside the mean, a fused kernel's rounding decides the result.
    g.keep_feeds(lambda feed: all(x.arrays[feed].shape[axis] for axis in axes))
    g.keep_feeds(
        lambda feed: np.all(x.arrays[feed].std(tuple(axes)) > 0.1 * (0.5 + np.abs(x.arrays[feed]).max(tuple(axes))))
    )
    if g.opset >= 17 and g.chance(0.3):
        parameters = [g.weight(x.shape[axes[0] :], x.dtype) for _ in range(g.choose(1, 2))]
        results = g.multi(
            "LayerNormalization", g.usually(1, 2, 3), x, *parameters, axis=axes[0], epsilon=g.choose(None, 0.1)
        )
        y = g.usually(results[0], results[-1])
    else:
        centered = g.op("Sub", x, g.op("ReduceMean", x, axes=g.usually(axes, [0]))) if g.chance(0.6) else x
        squares = g.op("Pow", centered, g.usually(2, 4)) if g.chance(0.6) else g.op("Mul", centered, centered)
        variance = g.op(g.usually("ReduceMean", "ReduceSum"), squares, axes=axes, keepdims=g.usually(1, 0))
        root = g.op("Sqrt", total(g, variance, g.choose(1e-5, 1e-6, 0.1)))
        top = g.usually(centered, x)
        y = (
            g.op("Div", top, root)
            if g.chance(0.5)
            else product(g, top, g.op("Div", 1, root) if g.chance(0.5) else g.op("Reciprocal", root))
        )
    if narrow:
        y = g.op("Cast", y, to=10)
    for op in ("Mul", "Add")[: g.choose(0, 1, 2, 2)]:
        y = _combine(g, op, [y, g.usually(g.weight(y.shape[-1:], y.dtype), partner(g, y))])
    return y


def tied_table(g: Builder) -> Value:
    table = g.weight([40, 8], g.float)
    copy = table.arrays[0].T.copy()
    copy[3, 17] += g.usually(0, 1)
    x = g.op("Gather", table, g.input(g.choose(["A"], ["A", "B"]), np.int64))
    return g.op("MatMul", unary(g, x), g.constant(copy, g.float))


def _rotate(g: Builder, x: Value, positions: Value) -> Value:
    half = x.shape[-1] // 2
    angles = g.op("Mul", g.op("Unsqueeze", g.op("Cast", positions, to=1), axes=[1]), g.weight([half], np.float32))
    angles = g.op("Concat", angles, g.usually(angles, g.op("Neg", angles)), axis=-1)
    cos, sin = (
        g.op("CastLike", g.op(op, angles), x) if x.dtype != np.float32 else g.op(op, angles) for op in ("Cos", "Sin")
    )
    first, second = g.op("Slice", x, [0], [half], [-1]), g.op("Slice", x, [half], [END], [-1])
    turned = g.op(
        "Concat", *g.usually((g.op("Neg", second), first), (second, first), (g.op("Neg", first), second)), axis=-1
    )
    return total(g, product(g, x, cos), product(g, turned, sin))


def _mask(g: Builder, scores: Value, positions: Value, has_cache: bool) -> Value:
    """Every row keeps a key."""
    how = g.choose("none", "causal", "causal", "padding", "bias")
    lowest = g.choose(float(np.finfo(scores.dtype).min), -10000.0, -math.inf)
    if how == "causal":
        keys = g.op("Range", 0, scalar_size(g, scores, -1), 1)
        queries = g.op("Unsqueeze", g.op("Add", positions, g.usually(1, 2)), axes=[1])
        allowed = g.op("Less", keys, queries)
        if g.chance(0.2):
            allowed = g.op("And", allowed, g.op("Greater", keys, g.op("Sub", queries, 4)))
    elif how == "padding" and not has_cache:
        padding = g.input(["A", "B"], np.int64)
        for array in padding.arrays.values():
            array[...] = array > -3
            array[:, -1:] = 1
        allowed = g.op("Cast", g.op("Unsqueeze", padding, axes=[1, 2]), to=9)
    elif how == "bias":
        shape = [g.choose(1, "A"), g.choose(1, scores.shape[1]), g.choose(1, "B"), 1 if has_cache else "B"]
        return total(g, scores, g.input(shape[g.choose(0, 0, 2) :], scores.dtype))
    else:
        return scores
    if g.chance(0.4):
        return g.op("Where", allowed, scores, lowest)
    return total(g, scores, g.op("Where", allowed, g.constant(0, scores.dtype), g.usually(lowest, -1.0)))


def attention(g: Builder) -> Value:
    heads, width = g.choose(1, 2, 4), g.choose(2, 4, 8)
    kv_heads = g.choose(heads, heads, 1, math.gcd(heads, 2))
    x = g.input(["A", "B", g.choose(heads * width, 4)])
    # Fused attention needs a batch that is not empty. For the standard operator, one without tokens is empty too.
    g.keep_feeds(lambda feed: x.arrays[feed].size if g.opset >= 23 else x.arrays[feed].shape[0])
    with g.private():
        batch, length, has_bias = size(g, x, 0), size(g, x, 1), g.chance(0.5)

        def project(count: int) -> Value:
            y = g.op("MatMul", x, g.weight([x.shape[-1], count * width], x.dtype, 0.1))
            y = total(g, y, g.weight([count * width], x.dtype)) if has_bias else y
            target = g.choose((batch, length, count, width), (0, 0, count, width), (batch, length, -1, width))
            return g.op("Transpose", g.op("Reshape", y, join(g, *target)), perm=[0, 2, 1, 3])

        q, k, v = project(heads), project(kv_heads), project(kv_heads)
        caches = [g.input(["A", kv_heads, "C", width]) for _ in range(g.choose(0, 2))]
        past = scalar_size(g, caches[0], 2) if caches else g.constant(0)
        positions = g.op("Range", past, g.op("Add", past, scalar_size(g, x, 1)), 1)
        if g.chance(0.4):
            q, k = _rotate(g, q, positions), _rotate(g, k, positions)
        if caches:
            k, v = (g.op("Concat", *g.usually(pair, pair[::-1]), axis=2) for pair in zip(caches, (k, v), strict=True))
        presents = [k, v] if caches else []
        if kv_heads != heads:
            axis = g.usually(2, 1)  # Along axis 1, the heads repeat in turn and not in groups.
            repeats = [heads // kv_heads if index == axis else 1 for index in range(5)]
            target = join(g, batch, heads, size(g, k, 2), width)
            k, v = (g.op("Reshape", g.op("Expand", g.op("Unsqueeze", y, axes=[axis]), repeats), target) for y in (k, v))
        scale, early = g.usually(width**-0.5, 0.3, -0.5), g.chance(0.4)
        q = product(g, q, scale) if early else q
        if g.opset >= 12 and g.chance(0.15):
            g.keep_feeds(lambda feed: q.arrays[feed].size)
            scores = g.op("Einsum", q, k, equation=g.usually("bhqd,bhkd->bhqk", "bhqd,bhkd->bhkq"))
        else:
            scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = scores if early else g.op("Div", scores, 1 / scale)
        weights = g.op("Softmax", _mask(g, scores, positions, bool(caches)), axis=g.usually(-1, 3, 2, None))
        y = g.op("Transpose", g.op("MatMul", weights, v), perm=g.usually([0, 2, 1, 3], [0, 1, 2, 3], [0, 2, 3, 1]))
        y = g.op("Reshape", y, join(g, batch, length, g.choose(-1, heads * width)))
    g.exported += presents + g.usually([], [weights])
    g.pool.append(y)
    return y


NETWORK_MOTIFS = (
    linear,
    linear,
    window,
    window,
    contraction,
    resize,
    activation,
    norm,
    norm,
    tied_table,
    attention,
    attention,
)
