"""The rules for shape arithmetic and data movement, checked against ONNX Runtime on random programs."""

import math
import random

import numpy as np
import onnx
import pytest

from harness import assert_same_outputs, count_operators, normal, optimize, save_model

SIZES = ("B", "S")
FEEDS = [{"B": 5, "S": 7}, {"B": 1, "S": 2}, {"B": 3, "S": 1}, {"B": 0, "S": 3}, {"B": 2, "S": 0}]


class Program:
    """Random data movement, spelled as exporters do. An axis is a list of factors, each a number or a name."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []

    def node(self, op, *inputs, **attributes):
        name = f"v{len(self.lines)}"
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(f"{name} = {op}{f'<{listed}>' if listed else ''}({', '.join(inputs)})")
        return name

    def ints(self, *numbers):
        return self.node("Constant", value=f"int64[{len(numbers)}] {{{', '.join(map(str, numbers))}}}")

    def size(self, factors):
        product = self.ints(math.prod(f for f in factors if f not in SIZES))
        for name in (f for f in factors if f in SIZES):
            measured = self.node("Gather", self.node("Shape", self.node("Neg", "x")), self.ints("BS".index(name)))
            product = self.node("Mul", product, measured)
        return product

    def reshape(self, value, axes):
        sizes = [self.size(axis) for axis in axes]
        if self.random.random() < 0.3:
            free = self.random.randrange(len(axes))
            # Seldom in a way that rejects empty inputs, since that would hold for the whole model.
            if not any(f in SIZES for axis in axes[:free] + axes[free + 1 :] for f in axis):
                sizes[free] = self.ints(-1)
        return self.node("Reshape", value, self.node("Concat", *sizes, axis=0), allowzero=1), axes

    def regroup(self, value, axes):
        groups = [[]]
        for factor in (f for axis in axes for f in axis):
            if len(groups) < 5 and self.random.random() < 0.6:
                groups.append([])
            groups[-1].append(factor)
        return self.reshape(value, groups)

    def permute(self, value, axes, perm):
        return self.node("Transpose", value, perm=perm), [axes[i] for i in perm]

    def transpose(self, value, axes):
        return self.permute(value, axes, self.random.sample(range(len(axes)), len(axes)))

    def sandwich(self, value, axes):
        """A movement, some work, and the movement back."""
        if self.random.random() < 0.5:
            value, moved = self.regroup(value, axes)
            return self.reshape(self.work(self.work(value, moved), moved), axes)
        perm = self.random.sample(range(len(axes)), len(axes))
        value, moved = self.permute(value, axes, perm)
        return self.permute(self.work(self.work(value, moved), moved), moved, np.argsort(perm).tolist())

    def work(self, value, axes):
        axis = self.random.randrange(len(axes))
        kind = self.random.randrange(4)
        if kind == 0:
            return self.node("Softmax", value, axis=axis)
        if kind == 1:
            return self.node("Mul", value, self.node("Tanh", value))
        if kind == 2:
            return self.node("Sub", value, self.node("ReduceSum", value, self.ints(axis)))
        length = self.node("Squeeze", self.size(axes[axis]), self.ints(0))
        scalars = [self.node("Constant", value_int=number) for number in (0, 1)]
        ramp = self.node("Cast", self.node("Range", scalars[0], length, scalars[1]), to=1)
        line = [axes[axis]] + [[]] * (len(axes) - axis - 1)
        ramp = self.node("Expand", self.reshape(ramp, line)[0], self.node("Shape", value))
        return self.node("Add", value, ramp)

    def repeat(self, value, axes):
        if len(axes) > 4 or sum(map(len, axes)) > 6:
            return value, axes
        place = self.random.randrange(len(axes) + 1)
        axes = [*axes[:place], [2], *axes[place:]]
        sizes = self.node("Concat", *map(self.size, axes), axis=0)
        return self.node("Expand", self.node("Unsqueeze", value, self.ints(place)), sizes), axes

    def rotate(self, value, axes):
        axis = self.random.randrange(len(axes))
        cut = self.ints(self.random.choice([-2, -1, 0, 1, 2]))
        parts = [
            self.node("Slice", value, self.ints(0), cut, self.ints(axis)),
            self.node("Slice", value, cut, self.size(axes[axis]), self.ints(axis)),
        ]
        return self.node("Concat", *self.random.sample(parts, 2), axis=axis), axes

    def text(self, chains, steps):
        moves = [self.regroup, self.regroup, self.transpose, self.transpose, self.sandwich, self.repeat, self.rotate]
        for chain in range(chains):
            value, axes = "x", [["B"], ["S"], [2, 3], [], [2, 2]]
            for _ in range(steps):
                value, axes = self.random.choice(moves)(value, axes)
            self.lines.append(f"y{chain} = Neg({value})")
        outputs = ", ".join(f"float[] y{chain}" for chain in range(chains))
        header = '<ir_version: 8, opset_import: ["" : 15]>'
        return f"{header} g (float[B,S,6,1,4] x) => ({outputs}) {{ {' '.join(self.lines)} }}"


def check_program(folder, seed, chains):
    source = save_model(folder, Program(seed).text(chains, steps=4))
    result = optimize(source, "--target", "onnx", passes=["simplify"])
    assert len(onnx.load(result).graph.node) < len(onnx.load(source).graph.node)
    feeds = [{"x": normal(sizes["B"], sizes["S"], 6, 1, 4)} for sizes in FEEDS]
    assert_same_outputs(source, result, feeds, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_random_movement_keeps_its_result_for_every_size(tmp_path, seed):
    check_program(tmp_path, seed, chains=20)


def test_a_linear_layer_needs_no_reshapes(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 14]> g (float[B,S,8] x) => (float[B,S,4] y)
    <int64[2] rows = {-1,8}, int64[2] leading = {0,1}, int64[1] width = {4}> {
      a = Reshape(x, rows)  b = Gemm<transB = 1>(a, w, bias)  s = Shape(x)  d = Gather(s, leading)
      t = Concat<axis = 0>(d, width)  y = Reshape<allowzero = 1>(b, t) }"""
    source = save_model(tmp_path, text, {"w": normal(4, 8), "bias": normal(4)})
    result = optimize(source, "--target", "onnx", passes=["simplify"])
    assert count_operators(result) == {"MatMul": 1, "Add": 1}
    assert_same_outputs(source, result, [{"x": normal(b, s, 8)} for b, s in ((2, 3), (1, 1), (0, 3))])


def test_an_empty_batch_is_accepted_wherever_the_source_accepts_it(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 14]> g (float[B,S,8] x) => (float[B,8,S] y)
    <int64[3] order = {0,2,1}> { s = Shape(x)  t = Gather(s, order)  y = Reshape(x, t) }"""
    source = save_model(tmp_path, text)
    assert_same_outputs(source, optimize(source), [{"x": normal(2, 3, 8)}, {"x": normal(0, 3, 8)}])
