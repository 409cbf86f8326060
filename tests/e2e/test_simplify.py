"""Each family of simplify's rules, checked against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from harness import NEWEST, assert_same_outputs, count_operators, normal, optimize, ortopt, random_feed, save_model

HEADER = '<ir_version: 9, opset_import: ["" : 18, "local" : 1, "ai.onnx.ml" : 3]>'
CONSTANTS = """float zero = {0}, float one = {1}, float three = {3}, float six = {6}, float minus = {-1},
    int64 k0 = {0}, int64 k1 = {1}, int64 k3 = {3}, bool yes = {1}, int64[8] border = {0,0,1,1,0,0,1,1}"""

# By family: a body that computes y from x, and the operators that must go.
FAMILIES = {
    "arithmetic": (
        """s = Shape(x)  o = ConstantOfShape(s)  a = Add(x, o)  n = Neg(a)  e = Exp(x)  b = Add(e, n)  r = Reciprocal(e)
        m = Mul(b, r)  l = Cast<to = 7>(x)  p = Add(l, k3)  q = Sub(p, k1)  t = Less(q, k3)  u = Not(t)
        y = Where(u, m, x)""",
        {"ConstantOfShape", "Neg", "Reciprocal", "Not"},
    ),
    "activations": (
        """a = Max(x, minus)  b = Min(a, one)  c = Relu(b)  t = Add(x, three)  u = Clip(t, zero, six)  v = Mul(x, u)
        h = Div(v, six)  s = Softmax<axis = 1>(h)  l = Log(s)  y = Add(c, l)""",
        {"Max", "Min", "Relu", "Div", "Log"},
    ),
    "idle nodes": (
        """a = Identity(x)  b, mask = Dropout(a)  c = Cast<to = 11>(b)  d = CastLike(c, x)  s = Shape(x)
        e = Resize<mode = "linear">(d, , , s)  f = AveragePool<kernel_shape = [1,1]>(e)  y = Tanh(f)""",
        {"Identity", "Dropout", "Cast", "CastLike", "Resize", "AveragePool"},
    ),
    "padding": (
        """a = Pad(x, border)  b = AveragePool<kernel_shape = [3,3]>(a)  c = Pad(b, border)  d = Conv(c, w)  r = Relu(d)
        e = Pad(r, border)  y = MaxPool<kernel_shape = [3,3], strides = [2,2]>(e)""",
        {"Pad"},
    ),
    "einsum": (
        't = Tanh(x)  a = Einsum<equation = "bhid,bhjd->bhij">(x, t)  y = Einsum<equation = "...jk,...ij">(t, a)',
        {"Einsum"},
    ),
    "lookups": (
        """i = ArgMax<axis = 3, keepdims = 0>(x)
        a = ai.onnx.ml.LabelEncoder<keys_int64s = [0,1,2,3], values_strings = ["a","b","c","b"]>(i)
        j = ai.onnx.ml.LabelEncoder<keys_strings = ["b","_Unused","a"], values_int64s = [1,0,-2]>(a)
        m = Gather(w, k1)  table = Gather(m, k0)  v = Gather(m, k1)  rows = Gather(table, j)  y = MatMul(rows, v)""",
        {"MatMul"},
    ),
    "positions": (
        """a = Gather<axis = 1>(x, k0)  b = Gather<axis = 1>(x, k1)  s = Constant<value_ints = [0,4,3,3]>()
        c = Reshape(a, s)  d = Reshape(b, s)  y = Sub(d, c)""",
        {"Gather"},
    ),
    "sequences": (
        """s = SplitToSequence<axis = 1, keepdims = 0>(x)  a = SequenceAt(s, k1)  b = SequenceAt(s, k0)
        e = SequenceEmpty()  f = SequenceInsert(e, a)  k = SequenceInsert(f, b)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(k)""",
        {"SplitToSequence", "SequenceAt", "SequenceInsert", "SequenceConstruct", "ConcatFromSequence"},
    ),
    "control flow": (
        """a, rows = Loop<body = b (int64 i, bool go, float[] s) => (bool again, float[] next, float[] row) {
            again = Identity(go)  next = Tanh(s)  row = Abs(s) }>(k1, yes, x)
        r, same, unused = Loop<body = b (int64 i, bool go, float[] s, float[] t, float[] u)
                                     => (bool again, float[] s2, float[] t2, float[] u2) {
            again = Identity(go)  s2 = Add(s, t)  t2 = Identity(t)  u2 = Sin(u) }>(k3, yes, a, x, x)
        k = ReduceMean<keepdims = 0>(rows)
        y = If<then_branch = t () => (float[] u) { u = Mul(r, k) },
               else_branch = e () => (float[] v) { v = Cos(r) }>(yes)
        """,
        {"If", "Sin", "Cos"},
    ),
    "functions": (
        """a = local.Leak(x)  y = local.Leak<slope = 0.75>(a) }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x)""",
        {"Leak"},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_rules_keep_the_result_and_settle(tmp_path, family):
    body, gone = FAMILIES[family]
    text = f"{HEADER} g (float[N,2,6,6] x) => (float[?,?,?,?] y) <{CONSTANTS}> {{ {body} }}"
    source = save_model(tmp_path, text, {"w": normal(3, 2, 3, 3)})
    result = optimize(source, "--target", "onnx", passes=["simplify"])
    assert not gone & set(count_operators(result))
    assert_same_outputs(source, result, [random_feed(source, N=1), random_feed(source, N=3)])
    assert optimize(result, "--target", "onnx", passes=["simplify"]).read_bytes() == result.read_bytes()


@pytest.mark.parametrize("tied", [True, False])
def test_a_transposed_table_is_stored_once_if_every_element_agrees(tmp_path, tied):
    table = normal(20001, 64)  # More than one band of the comparison.
    head = table.T.copy()
    head[-1, -1] += 0 if tied else 1
    text = f"{HEADER} g (int64[B,S] ids) => (float[B,S,20001] y) {{ x = Gather(table, ids)  y = MatMul(x, head) }}"
    source = save_model(tmp_path, text, {"table": table, "head": head})
    result = optimize(source, passes=["simplify"])
    assert round(result.stat().st_size / table.nbytes) == (1 if tied else 2)
    assert_same_outputs(source, result, atol=1e-4)


def test_an_unknown_rule_is_refused_with_the_nearest(tmp_path, gpt2_tiny):
    step = '{"pass": "simplify", "skip": ["identiy"]}'
    done = ortopt(gpt2_tiny, "-o", tmp_path / "out.onnx", "--passes", step, status=None)
    assert done.returncode != 0 and "did you mean 'identity'" in done.stderr


def test_a_freed_batch_runs(tmp_path):
    source = save_model(
        tmp_path, f"{HEADER} g (float[1,4] x) => (float[1,4] y) <float[1,4] t> {{ t = Abs(x) y = Neg(t) }}"
    )
    result = optimize(source, passes=[{"pass": "set-shapes", "inputs": {"x": ["batch", 4]}}, "simplify"])
    x = normal(3, 4)
    np.testing.assert_array_equal(NEWEST.run(result, {"x": x})["y"], -abs(x))
    assert onnx.load(result).graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_no_output_of_a_split_is_left_unread(tmp_path):
    """Up to 1.18 the runtime can give such an output's buffer to two values at once, from the second run on."""
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[N,4] x) => (float[N,2] y) {
      unread, b = Split<axis = 1>(x) c = Neg(b) d = Exp(c) e = Sin(d) f = Mul(c, e) y = Add(f, d)
    }"""
    source = save_model(tmp_path, text)
    result = optimize(source)
    assert count_operators(result)["Split"] == 0
    assert_same_outputs(source, result, [{"x": normal(3, 4)}] * 2)
