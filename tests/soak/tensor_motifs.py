"""Motifs of arithmetic, data movement and shape arithmetic. Each adds a few nodes, and returns its result."""

import math
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tests.soak.builder import INTEGERS, Builder, Value

END = np.iinfo(np.int64).max


def size(g: Builder, x: Value, axis: int) -> Value:
    """One size as a list, spelled in one of the ways that exporters have."""
    axis %= x.rank
    with g.private():
        if g.opset >= 15 and g.chance(0.3):
            return g.op("Shape", x, start=axis, end=axis + 1)
        shape = g.op("Shape", x)
        if g.chance(0.3):
            return g.op("Slice", shape, [axis], [axis + 1])
        return g.op("Unsqueeze", g.op("Gather", shape, axis - g.choose(0, x.rank)), axes=[0])


def scalar_size(g: Builder, x: Value, axis: int) -> Value:
    with g.private():
        return g.op("Gather", g.op("Shape", x), axis)


def join(g: Builder, *parts: Value | int) -> Value:
    with g.private():
        return g.op("Concat", *(part if isinstance(part, Value) else [part] for part in parts), axis=0)


def sizes_of(g: Builder, x: Value) -> list[Value | int]:
    return [x.shape[axis] if x.is_fixed(axis) and g.chance(0.7) else size(g, x, axis) for axis in range(x.rank)]


def formula(g: Builder, x: Value) -> Value:
    """A list of one integer, computed from sizes."""
    g.require(x.rank)
    value = size(g, x, g.axis(x.rank))
    with g.private():
        for _ in range(g.choose(0, 0, 1, 1, 2, 3)):
            other = size(g, x, g.axis(x.rank)) if g.chance(0.3) else g.constant([g.choose(1, 1, 2, 3, -1, -2)])
            op = g.choose("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Where", "Cast")
            if op in ("Neg", "Abs"):
                value = g.op(op, value)
            elif op == "Cast":
                value = g.op("Cast", g.op("Cast", value, to=g.choose(6, 6, 1, 2, 9)), to=7)
            elif op == "Where":
                value = g.op("Where", g.op(g.choose("Equal", "Less", "Greater"), value, other), other, value)
            elif op in ("Div", "Mod"):
                g.keep_feeds(lambda feed, divisor=other: divisor.arrays[feed].all())  # type: ignore[misc]
                value = g.op(op, value, other, fmod=g.choose(None, 1) if op == "Mod" else None)
            else:
                value = g.op(op, *g.random.sample([value, other], 2))
    return value


def partner(g: Builder, x: Value) -> Value:
    """Another operand for x: a value like it, or a constant that is neutral, uniform or varied, and may broadcast."""
    twins = [v for v in g.pool if v.dtype == x.dtype and v.shape[-1:] in (x.shape[-1:], (1,), ())]
    if twins and g.chance(0.4):
        return g.choose(*twins[-4:])
    fill = g.choose(0, 1, 1, 2, 0.5, -1, None, None, None)
    if fill is not None and g.chance(0.2):
        with g.private():
            value = numpy_helper.from_array(np.array([fill]).astype(x.dtype))
            return g.op("ConstantOfShape", g.op("Shape", g.choose(x, x, *twins)), value=value)
    shape = [n if x.is_fixed(axis) and g.chance(0.6) else 1 for axis, n in enumerate(x.shape)]
    shape = g.usually(shape[g.random.randint(0, x.rank) :], [1, *shape], [2, *shape], [n + (n == 1) for n in shape])
    return g.weight(shape, x.dtype) if fill is None else g.constant(np.full(shape, fill), x.dtype)


def binary(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor()
    other = partner(g, x)
    if x.dtype.kind == "b":
        return g.op(g.choose("And", "Or", "Xor"), *g.random.sample([x, other], 2))
    op = g.choose("Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", "Sum", "Pow", "PRelu")
    if op == "Pow":
        return g.op(op, x, g.choose(1, 2, 3, 0))
    if op == "Div":
        g.keep_feeds(lambda feed: np.all(np.abs(other.arrays[feed]) > 0.1))
        return g.op("Mul", g.op("Reciprocal", other), x) if g.chance(0.2) else g.op(op, x, other)
    return g.op(op, *g.random.sample([x, other], 2))


def unary(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor()
    ops = ["Not"] if x.dtype.kind == "b" else ["Neg", "Abs", "Relu", "Relu", "Sigmoid", "Tanh", "Sin", "Erf", "Elu"]
    op = g.choose(*ops, "Identity", "Dropout", *["Floor", "Ceil", "Round", "Sign"] * x.exact)
    x = g.op(op, x)
    return g.op(g.choose(op, op, *ops), x) if g.chance(0.4) else x


def clamps(g: Builder) -> Value:
    x = g.tensor("fi")
    for _ in range(g.choose(1, 2, 3)):
        low, high = (g.choose(None, -2, -1, 0, 0, 1, 2, 6) for _ in range(2))
        op = g.choose("Clip", "Clip", "Relu", "Min", "Max")
        x = g.op(op, x, min=low, max=high) if op == "Clip" else g.op(op, x, *[partner(g, x)] * (op != "Relu"))
    return x


def casts(g: Builder) -> Value:
    x = start = g.tensor(exact=g.chance(0.7))
    for _ in range(g.choose(1, 2, 2, 3)):
        dtype = np.dtype(
            g.choose(start.dtype, start.dtype, np.float32, np.float64, np.float16, np.bool_, *INTEGERS[2:])
        )
        if x.dtype.kind == "f" and dtype.kind != "f":  # Out of range, the result is undefined.
            g.require(x.exact and dtype.kind != "u")
            g.keep_feeds(lambda feed, value=x: np.all(np.abs(value.arrays[feed]) < 100))  # type: ignore[misc]
        if g.chance(0.15):
            x = g.op("CastLike", x, g.constant(0, dtype))
        else:
            x = g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
    return x


def select(g: Builder) -> Value:
    x = g.tensor("fi", exact=True)
    other = partner(g, x)
    g.require(other.exact)
    condition = g.op(g.choose("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, other)
    if g.chance(0.2):
        condition = partner(g, condition)
    if g.chance(0.4):
        condition = g.op("Not", condition)
    return g.op("Where", condition, *g.random.choices([x, other, partner(g, x)], k=2))


def reduce(g: Builder) -> Value:
    x = g.tensor("fi", range(1, 6))
    if x.exact and g.chance(0.15):
        op, along = g.choose("ArgMax", "ArgMin"), g.axis(x.rank)
        g.keep_feeds(lambda feed: x.arrays[feed].shape[along])
        return g.op(op, x, axis=along, keepdims=g.choose(0, 1))
    axes, keep = g.usually(g.axes(x.rank), None), g.choose(0, 1)
    g.keep_feeds(lambda feed: all(x.arrays[feed].shape[axis] for axis in axes or range(x.rank)))
    y = g.op("Reduce" + g.choose("Sum", "Mean", "Max", "Min", "Prod", "L2", "SumSquare"), x, axes=axes, keepdims=keep)
    return g.op("Squeeze" if keep else "Unsqueeze", y, axes=axes) if axes and g.chance(0.4) else y


def softmax(g: Builder) -> Value:
    x = g.tensor("f", range(1, 6))
    if g.chance(0.3):
        axes = [g.axis(x.rank)]
        g.keep_feeds(lambda feed: x.arrays[feed].size)
        powers = g.op("Exp", g.op("Sub", x, g.op(g.usually("ReduceMax", "ReduceMin"), x, axes=axes)))
        y = g.op("Div", powers, g.op("ReduceSum", powers, axes=g.usually(axes, [0]), keepdims=g.usually(1, 0)))
    else:
        y = g.op("Softmax", x, axis=g.choose(None, g.axis(x.rank)))
    g.keep_feeds(lambda feed: np.all(y.arrays[feed] > 1e-3))
    return g.op("Log", y) if g.chance(0.5) else y


def transpose(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor(ranks=range(1, 6))
    return g.op("Transpose", x, perm=g.usually(g.random.sample(range(x.rank), x.rank), None))


def reshape(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor()
    target = sizes_of(g, x)
    at = g.random.randrange(max(x.rank, 1))
    how = g.choose("merge", "merge", "split", "split", "shuffle", "one", "same")
    if how == "merge" and at + 1 < x.rank:
        a, b = target[at : at + 2]
        with g.private():
            target[at : at + 2] = [
                a * b if isinstance(a, int) and isinstance(b, int) else g.op("Mul", join(g, a), join(g, b))
            ]
    elif how == "split" and x.rank and x.is_fixed(at):
        factor = math.gcd(x.shape[at], g.choose(2, 3, 4))
        target[at : at + 1] = [factor, x.shape[at] // factor]
    elif how == "shuffle" and target:
        g.random.shuffle(target)
    elif how == "one" or not target:
        target.insert(at, 1)
    if g.chance(0.4):
        target[g.axis(len(target))] = -1
    if target and g.chance(0.2):
        target[0] = 0
    allow_zero, shape = g.choose(None, None, 1) if g.opset >= 14 else None, join(g, *target)
    g.keep_feeds(lambda feed: not (allow_zero and {0, -1} <= set(shape.arrays[feed])))  # ONNX forbids it.
    return g.op("Reshape", x, shape, allowzero=allow_zero)


def expand(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor()
    other = g.tensor(ranks=range(1, 6))
    grown = [
        g.choose(1, 2, size(g, other, 0)) if n == 1 else g.choose(1, s)
        for n, s in zip(x.shape, sizes_of(g, x), strict=True)
    ]
    if x.rank and g.chance(0.25):
        return g.op("Tile", x, [g.choose(1, 1, 2) for _ in x.shape])
    target = join(g, *g.choose([], [], [1], [2]), *grown or [1])
    if g.chance(0.3):
        with g.private():
            target = g.op("Where", g.op("Equal", target, -1), 1, target)
    return g.op("Expand", x, target)


def move(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor()
    how = g.choose("transpose", "transpose", "reshape", "reshape", "expand", "Flatten", "Unsqueeze", "Squeeze")
    if how == "Flatten":
        return g.op(how, x, axis=g.random.randint(-x.rank, x.rank))
    if how == "Unsqueeze":
        return g.op(how, x, axes=[g.axis(x.rank + 1)])
    if how == "Squeeze":
        return g.op(how, x, axes=g.usually([axis for axis, n in enumerate(x.shape) if n == 1][:2] or None, None))
    return {"transpose": transpose, "reshape": reshape, "expand": expand}[how](g, x)


def moves(g: Builder) -> Value:
    x = g.tensor()
    for _ in range(g.choose(2, 2, 3, 4)):
        x = move(g, x)
    return x


def there_and_back(g: Builder) -> Value:
    """A Transpose or Reshape, some work, and then its inverse."""
    x = g.tensor("fi", range(2, 6))
    perm = g.random.sample(range(x.rank), x.rank)
    transposed = g.chance(0.6)
    y = g.op("Transpose", x, perm=perm) if transposed else g.op("Reshape", x, join(g, -1, sizes_of(g, x)[-1]))
    for _ in range(g.choose(1, 2, 3)):
        g.pool.append(y)
        y = g.choose(unary, binary, binary, reduce, softmax, cut, concat, pad, casts)(g)
    if transposed:
        return g.op("Transpose", y, perm=g.usually([int(axis) for axis in np.argsort(perm)], perm))
    return g.op("Reshape", y, join(g, *sizes_of(g, x)))


def cut(g: Builder, x: Value | None = None) -> Value:
    x = x or g.tensor(ranks=range(1, 6))
    axes = g.axes(x.rank)
    for _ in range(g.choose(1, 1, 2)):
        bounds = []
        for usual in ((0, 0, 0, 1, 2, -1, -2, -END, END), (END, END, END, 1, 2, 3, -1, 9, -END)):
            bounds.append(join(g, *(formula(g, x) if g.chance(0.3) else g.choose(*usual) for _ in axes)))
        steps = g.choose(None, [g.choose(1, 1, 2, -1, -1, -2, 3) for _ in axes])
        # Going backward to the largest integer, the runtime and the specification differ.
        g.require(not any(step < 0 and end == END for step, end in zip(steps or [], bounds[1].arrays[0], strict=False)))
        x = g.op("Slice", x, *bounds, axes, steps)
    g.require(x.arrays[0].size or g.chance(0.2))
    return x


def gather(g: Builder) -> Value:
    x = g.tensor(ranks=range(1, 6))
    axis = g.axis(x.rank)
    n = x.shape[axis]
    if g.chance(0.25):
        with g.private():
            indices = g.op("Range", g.choose(0, 0, 1), scalar_size(g, x, axis), g.choose(1, 1, 2))
    else:
        indices = g.constant(g.choose(0, -1, [0], [-1], list(range(n)), list(range(1, n)), [-2, -1], [-1, 0], [[0, 0]]))
    y = g.op("Gather", x, indices, axis=axis)
    return move(g, y) if g.chance(0.3) else y


def concat(g: Builder) -> Value:
    x = g.tensor(ranks=range(1, 6))
    axis = g.axis(x.rank)
    parts = [
        g.choose(x, unary(g, x), g.op("Slice", x, [0], [g.choose(0, 1, -1)], [axis])) for _ in range(g.choose(1, 2, 3))
    ]
    y = g.op("Concat", *parts, axis=axis)
    if g.chance(0.3):
        y = g.op("Concat", y, x, axis=g.usually(axis, g.axis(x.rank)))
    if g.chance(0.4):
        edge = g.usually(size(g, parts[0], axis), formula(g, x))
        y = g.op("Slice", y, *g.choose(([0], edge), (edge, [END])), [axis])
    return y


def parts(g: Builder) -> Value:
    """Takes a tensor apart, and puts it together again."""
    x = g.tensor(ranks=range(1, 6))
    axis = g.axis(x.rank)
    n = x.shape[axis]
    g.require(2 <= n <= 6)
    at = g.random.randint(1, n - 1)
    how = g.choose("Split", "Slice", "Gather", "Sequence")
    if how == "Split":
        evenly: dict[str, Any] = {"num_outputs": 2} if g.opset >= 18 else {}
        pieces = g.multi(how, 2, x, axis=axis, **g.choose(evenly, {"split": [at, n - at]}))
    elif how == "Slice":
        pieces = [
            g.op(how, x, [0], [at], [axis]),
            g.op(how, x, [g.usually(at, at - 1, at - n)], [g.choose(n, END)], [axis]),
        ]
    elif how == "Gather":
        pieces = [g.op("Unsqueeze", g.op(how, x, g.constant(index), axis=axis), axes=[axis]) for index in range(n)]
    else:
        sequence = g.op(
            "SplitToSequence", x, g.choose(None, g.constant(at), [at, n - at]), axis=axis, keepdims=g.usually(1, 0)
        )
        pieces = [g.op("SequenceAt", sequence, g.constant(index)) for index in (0, -1)]
    pieces = [unary(g, piece) if g.chance(0.3) else piece for piece in g.usually(pieces, pieces[::-1], pieces[1:])]
    if g.chance(0.8):
        return g.op("Concat", *pieces, axis=axis)
    sequence = g.op("SequenceInsert", g.op("SequenceConstruct", *pieces), pieces[0], g.choose(None, g.constant(-1)))
    if g.chance(0.5):
        sequence = g.op("SequenceErase", sequence, g.choose(None, g.constant(0)))
    return g.op("ConcatFromSequence", sequence, axis=axis, new_axis=g.usually(0, 1))


def pad(g: Builder) -> Value:
    x = g.tensor("fi", range(1, 6))
    pads = [g.usually(0, 1, 1, 2, -1) for _ in range(2 * x.rank)]
    mode = g.usually("constant", "edge", "reflect")
    g.keep_feeds(lambda feed: x.arrays[feed].size and (mode == "constant" or min(x.arrays[feed].shape) > 2))
    g.keep_feeds(lambda feed: min(pads) == 0 or min(x.arrays[feed].shape) > 2)
    return g.op("Pad", x, join(g, *pads[:-1], g.usually(pads[-1], size(g, x, 0))), g.choose(None, 0, 1), mode=mode)


def from_sizes(g: Builder) -> Value:
    x = g.tensor(ranks=range(1, 6))
    how = g.choose("Range", "ConstantOfShape", "Size", "formula", "Trilu", "NonZero", "ScatterND", "TopK")
    if how == "Range":
        bounds = [
            g.op("Squeeze", formula(g, x), axes=[0]) if g.chance(0.6) else g.constant(g.choose(0, 1, 4))
            for _ in range(2)
        ]
        return g.op(how, *bounds, g.usually(1, 2, -1))
    if how == "ConstantOfShape":
        value = numpy_helper.from_array(g.numbers([1], g.choose(g.float, np.int64, np.bool_)))
        return g.op(how, join(g, formula(g, x), g.choose(1, 2)), value=value)
    if how == "Trilu":
        return g.op(how, x, g.choose(None, g.constant(1), scalar_size(g, x, 0)), upper=g.choose(0, 1))
    if how == "ScatterND":
        rows = g.usually(list(range(x.shape[0])), [0], list(range(x.shape[0]))[::-1])
        return g.op(how, x, [[row] for row in rows], g.op("Gather", unary(g, x), rows))
    if how == "TopK":
        g.require(x.exact)
        return g.multi(how, 2, x, g.choose([1], size(g, x, -1)))[0]
    g.require(how != "NonZero" or x.exact)
    return formula(g, x) if how == "formula" else g.op(how, x)


def integer_chain(g: Builder) -> Value:
    x = g.tensor("iu")
    for _ in range(g.choose(2, 3)):
        x = g.op(g.choose("Add", "Add", "Sub", "Mul"), *g.usually(list, reversed)([x, g.choose(1, 2, 7, 100)]))
    return x


def filled(g: Builder) -> Value:
    x = g.tensor("fi", range(1, 6))
    fill = g.op("ConstantOfShape", g.op("Shape", x), value=numpy_helper.from_array(g.numbers([1], x.dtype)))
    return g.choose(unary, binary)(g, fill)


def index_rows(g: Builder) -> Value:
    x = g.tensor(ranks=range(1, 5))
    how = g.choose("GatherND", "Transpose", "Split", "Dropout")
    if how == "GatherND":
        g.keep_feeds(lambda feed: all(x.arrays[feed].shape[:2]))  # The runtime lets any index into nothing pass.
        return g.op(how, x, g.choose([[0], [-1]], [0], [[[0]], [[0]]], [[0, 0]]))
    if how == "Transpose":
        return g.op("Gather", transpose(g, x), g.constant(g.choose(0, -1, [0], [[0, 0]])), axis=g.axis(x.rank))
    if how == "Split":
        return g.op(how, x, axis=g.axis(x.rank), num_outputs=1 if g.opset >= 18 else None)
    g.require(g.opset >= 12)  # Before that, the mask is not defined outside training.
    return g.multi(how, 2, x)[g.usually(0, 1)]


def quantized(g: Builder) -> Value:
    x = g.tensor("f", exact=True)
    scale, zero = g.constant(0.125, x.dtype), g.constant(g.choose(0, 3), g.choose(np.uint8, np.int8))
    for work in (move, None):
        x = g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)
        x = work(g, x) if work else x
    return x


def positions(g: Builder) -> Value:
    """Takes each position of an axis by itself, and reshapes it."""
    x = g.tensor(ranks=range(1, 6))
    axis = g.axis(x.rank)
    count = x.shape[axis]
    g.require(x.is_fixed(axis) and 1 < count < 5)
    indices = g.random.sample(range(count), g.usually(count, count - 1))
    target = g.choose([-1], [-1, 1], [1, -1], [0, -1], [0, 1, -1], None)
    with g.private():
        taken = [g.op("Gather", x, g.constant(index - g.usually(0, count)), axis=axis) for index in indices]
        shaped = [g.op("Reshape", part, target) if target else g.op("Unsqueeze", part, axes=[0]) for part in taken]
    g.exported += g.usually([], taken[:1])
    return g.op("Concat", *shaped, axis=-1)


def table_product(g: Builder) -> Value:
    dtype = g.choose(g.float, g.float, np.int64)
    table = g.weight([g.choose(3, 7) for _ in range(g.choose(2, 2, 3))], dtype)
    axis, end = g.usually(g.choose(0, -2), -1), size(g, g.tensor(ranks=range(1, 6)), 0)
    with g.private():
        if g.chance(0.5):
            rows = g.op("Gather", table, g.op("Mod", end, [3]), axis=axis)
        else:
            rows = g.op("Slice", table, [0], end, g.usually([axis], None))
    return g.op("MatMul", rows, g.weight([rows.shape[-1], g.usually(2, 20)], dtype))


def encoders(g: Builder) -> Value:
    x, given = g.op("Cast", g.tensor("iu"), to=7), "int64"
    labels: dict[str, list[Any]] = {"int64": [-1, 0, 1, 2], "float": [-0.0, 0.5, 1.0], "string": ["_Unused", "a", "b"]}
    g.domains["ai.onnx.ml"] = 2
    with g.private():
        for kind in (g.choose(*labels), g.choose("int64", "float")):
            keys = g.random.sample(labels[given], 2) + g.usually([], labels[given][:2])
            table = {f"keys_{given}s": keys, f"values_{kind}s": [g.choose(*labels[kind]) for _ in keys]}
            table |= {f"default_{kind}": g.choose(*labels[kind])} if g.chance(0.5) else {}
            x, given = g.add(helper.make_node("LabelEncoder", [x.name], [], domain="ai.onnx.ml", **table))[0], kind
    return g.op("Identity", x)


def twin(g: Builder) -> Value:
    """Repeats an earlier node, perhaps with its operands swapped."""
    g.require(g.nodes)
    node = g.choose(*g.nodes[-8:])
    g.require(
        node.op_type not in ("If", "Loop", "Scan", "Constant", "Div", "Mod", "Pad", "Slice") and len(node.output) == 1
    )
    g.require(g.values.get(node.output[0]) in g.pool)
    copy = helper.make_node(node.op_type, g.usually(list(node.input), node.input[::-1]), [], domain=node.domain)
    copy.attribute.extend(node.attribute)
    return g.add(copy)[0]


def constant_tensor(g: Builder) -> Value:
    """Starts a chain that can be folded."""
    value = g.weight([g.choose(1, 2, 3, 4) for _ in range(g.choose(1, 2, 3))], g.choose(g.float, *INTEGERS[3:]))
    g.pool.append(value)
    return g.choose(unary, binary, move, reduce, cut, gather, casts, select, pad)(g)


TENSOR_MOTIFS = (
    *[binary, moves, there_and_back, cut, reshape, casts] * 2,
    *[unary, clamps, select, reduce, softmax, move, expand, gather, concat, parts, pad, from_sizes, twin],
    *[constant_tensor, integer_chain, filled, index_rows, quantized, positions, table_product, encoders],
)
