"""Graphs whose plain result is right, but trips a fault of the runtime, or meets a gap in its kernels."""

import numpy as np
import onnx
import pytest

from harness import NEWEST, OLDEST, RUNTIMES, assert_same_outputs, count_operators, normal, optimize, save_model

ROW = "g (float[4] p, float[4] q) => (float[4] u, float[4] v) { u = Add(p, q) v = Neg(q) }"
CODES = np.arange(8).reshape(2, 4)
WEIGHT = "<int8[4,2] w = {3, -4, 2, 0, 5, -4, -5, 3}, float scale = {0.125}, int8 zero = {5}>"

# The opset, the graph, its feed, and the passes if not the default ones.
CASES = {
    "a Scan's unread output": (
        13,
        f"""(float[N,4] x, float[N,4] w) => (float[4] z, float[N,4] y) <int64 one = {{1}}> {{
            first = ReduceMax<axes = [0], keepdims = 0>(x) s, unread = Scan<num_scan_inputs = 1, body = {ROW}>(first, x)
            z = Neg(s) a = Mul(w, w) b = ReduceMean<axes = [1]>(a) c = Sqrt(b) d = Reciprocal(c) e = Mul(w, d)
            y = CumSum<reverse = 1>(e, one) }}""",
        {"x": normal(40, 4), "w": normal(40, 4, seed=1)},
        ["simplify"],
    ),
    "a Transpose of doubles before a MatMul": (
        13,
        "(double[N,2,3] x) => (double[N,2,2] y) { t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t) }",
        {"x": normal(2, 2, 3, dtype=np.float64)},
        None,
    ),
    "a SiLU of doubles": (
        13,
        "(double[N] x) => (double[N] y) { s = Sigmoid(x) n = Neg(s) m = Neg(n) y = Mul(x, m) }",
        {"x": normal(3, dtype=np.float64)},
        None,
    ),
    "a Relu before a Clip of int8": (
        20,
        """(int8[3] x) => (int8[3] y) <int8 low = {3}, int8 high = {2}> {
            r = Relu(x) m = Transpose(r) y = Clip(m, low, high) }""",
        {"x": np.array([-1, 1, 3], np.int8)},
        None,
    ),
    "a quantized weight with a dead reader": (
        17,
        f"""(float[N,4] x) => (float[N,2] y) {WEIGHT} {{
            d = DequantizeLinear(w, scale, zero) dead = Relu(d) y = MatMul(x, d) }}""",
        {"x": normal(3, 4)},
        None,
    ),
    "a quantized weight in twin products": (
        17,
        f"""(float[N,4] x) => (float[N,2] y) {WEIGHT} {{
            d = DequantizeLinear(w, scale, zero) p = MatMul(x, d) q = MatMul(x, d) y = Mul(p, q) }}""",
        {"x": normal(3, 4)},
        None,
    ),
    "a mean that drops its axis before a square root": (
        17,
        """(float[2,2] x) => (float[2,2] y) <float two = {2}, float epsilon = {0.00001}, float[2] w = {0.75, -0.25}> {
            p = Pow(x, two) m = ReduceMean<axes = [-1], keepdims = 0>(p) a = Add(m, epsilon) r = Sqrt(a)
            dead = Neg(r) n = Div(x, r) y = Mul(n, w) }""",
        {"x": normal(2, 2)},
        None,
    ),
    "a mean of fourth powers before a square root": (
        17,
        """(float[3,2] x) => (float[3,2] y) <float four = {4}, float epsilon = {0.00001}, float[2] w = {0.75, -0.25}> {
            p = Pow(x, four) m = ReduceMean<axes = [-1]>(p) a = Add(m, epsilon) r = Sqrt(a)
            dead = Neg(p) n = Div(x, r) y = Mul(n, w) }""",
        {"x": normal(3, 2)},
        None,
    ),
    "an epsilon that comes first": (
        11,
        """(float[3,2] x) => (float[3,2] y) <float two = {2}, float epsilon = {0.5}, float[2] w = {0.75, -0.25}> {
            p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) a = Add(epsilon, m) r = Sqrt(a)
            dead = Neg(p) n = Div(x, r) y = Mul(n, w) }""",
        {"x": normal(3, 2)},
        ["simplify"],
    ),
    "a GELU of rank 0": (
        14,
        """(float x) => (float y)
            <float three = {3}, float a = {0.044715}, float b = {0.7978846}, float one = {1}, float half = {0.5}> {
            p = Pow(x, three) q = Mul(a, p) r = Add(q, x) s = Mul(b, r) dead = Neg(r) t = Tanh(s) u = Add(t, one)
            h = Mul(x, half) g = Mul(h, u) y = Neg(g) }""",
        {"x": normal()},
        None,
    ),
    "fractions cut off before a test for zero": (
        18,
        "(float[2] x) => (bool[2] y) { n = Cast<to = 7>(x) dead = Shape(n) b = Cast<to = 9>(n) y = Not(b) }",
        {"x": np.array([0.5, 2], np.float32)},
        None,
    ),
    "integers cut short and cast back": (
        17,
        "(int32[2] x) => (int32[2] y) { n = Cast<to = 4>(x) dead = Shape(n) y = Cast<to = 6>(n) }",
        {"x": np.array([-3, 70_000], np.int32)},
        None,
    ),
    "a quantized weight whose product loses a second Relu": (
        17,
        f"""(float[N,4] x) => (float[N,2] y) {WEIGHT} {{
            d = DequantizeLinear(w, scale, zero) p = MatMul(x, d) r = Relu(p) y = Relu(r) }}""",
        {"x": normal(3, 4)},
        None,
    ),
    "a Gemm of doubles before a Relu": (
        14,
        "(double[2,2] x) => (double[2,2] y) { g = Gemm(x, x) m = Max(g, g) y = Relu(m) }",
        {"x": normal(2, 2, dtype=np.float64)},
        None,
    ),
    "a quantized weight that is reshaped": (
        21,
        """(float[N,4] x) => (float[N,2] y)
            <int8[8] w = {3, -4, 2, 0, 5, -4, -5, 3}, float scale = {0.125}, int8 zero = {5}, int64[2] to = {4, 2}> {
            d = DequantizeLinear(w, scale, zero) r = Reshape(d, to) y = MatMul(x, r) }""",
        {"x": normal(3, 4)},
        None,
    ),
    "a reduction with nothing to do": (
        18,
        "(float[N,4] x) => (float[N,4] y) { r = ReduceSum<noop_with_empty_axes = 1>(x) y = Neg(r) }",
        {"x": normal(2, 4)},
        ["fuse"],
    ),
    "a Relu before a Clip of doubles": (
        25,
        """(double[2] x) => (double[2] y) <double low = {1}, double high = {0.5}> {
            r = Relu(x) m = Max(r, r) y = Clip(m, low, high) }""",
        {"x": np.array([-1.0, 3])},
        None,
    ),
    "a Relu of int64 that is no longer expanded": (
        18,
        "(int64[2] x) => (int64[2] y) { y = Relu(x) }",
        {"x": np.array([-1, 3])},
        [{"pass": "convert-opset", "opset": 19}],
    ),
    "an empty batch beside one computed size": (
        15,
        """(float[A,4,B] x, int64[1] n) => (float[A,4,?] y) <int64[1] zero = {0}, int64[1] one = {1}> {
            s = Shape(x) four = Gather(s, one) t = Concat<axis = 0>(zero, four, n) y = Reshape(x, t) }""",
        {"x": normal(0, 4, 3), "n": np.array([3])},
        None,
    ),
    "a size of another tensor beside a computed one": (
        13,
        """(float[A,B] x, float[C,6] w, int64[1] n) => (float[A,?,6] y)
            <int64 i = {0}, int64[1] zero = {0}, int64[1] six = {6}> { s = Shape(x) a = Gather(s, i)
            u = Unsqueeze(a, zero) t = Concat<axis = 0>(u, n, six) y = Reshape(w, t) }""",
        {"x": normal(3, 2), "w": normal(12, 6), "n": np.array([4])},
        ["fuse"],
    ),
    "int8 codes that are reshaped": (
        21,
        """(int8[2,4] x) => (float[8] y) <float s = {0.5}, int8 z = {3}, int64[1] one = {1}> {
            d = DequantizeLinear(x, s, z) f = Flatten<axis = 2>(d) y = Squeeze(f, one) }""",
        {"x": CODES.astype(np.int8)},
        None,
    ),
    "reshaped codes that a branch reads": (
        19,
        """(uint8[2,4] x, bool c) => (float[8] y) <float s = {0.5}, uint8 z = {3}, int64[1] one = {1}> {
            d = DequantizeLinear(x, s, z) f = Flatten<axis = 2>(d) r = Squeeze(f, one)
            y = If(c) <then_branch = t () => (float[8] p) { p = Neg(r) },
                       else_branch = e () => (float[8] q) { q = Abs(r) }> }""",
        {"x": CODES.astype(np.uint8), "c": np.array(True)},
        None,
    ),
    "an empty constant": (
        17,
        "(float[N,1] x) => (float[N,0] y) <float[1,0] c = {}> { n = Neg(x) y = Add(n, c) }",
        {"x": normal(3, 1)},
        None,
    ),
    "a Cast and back that a branch reads": (
        13,
        """(float[8] x, bool c) => (float[8] y) { h = Cast<to = 16>(x) i = Identity(h) r = Cast<to = 1>(i)
            y = If(c) <then_branch = t () => (float[8] p) { p = Neg(r) },
                       else_branch = e () => (float[8] q) { q = Abs(r) }> }""",
        {"x": np.arange(8, dtype=np.float32), "c": np.array(True)},
        None,
    ),
    "a slope that enlarges its input": (
        17,
        """(float[1,1] c, float[2,N] x) => (float[2,?,2] y) {
            p = PRelu(c, x) s = Shape<end = 1>(p) rest = Constant<value_ints = [-1, 2]>()
            t = Concat<axis = 0>(s, rest) y = Reshape(p, t) }""",
        {"c": -np.ones((1, 1), np.float32), "x": normal(2, 4)},
        None,
    ),
    "an empty Softmax over several axes": (
        11,
        "(float[A,2] x) => (float[A,2] y) { y = Softmax<axis = 0>(x) }",
        {"x": normal(0, 2)},
        [{"pass": "convert-opset", "opset": 14}],
    ),
    "operators of doubles that had no kernel": (
        18,
        """(double[4] x) => (double[4] y) <double low = {-0.1}, double[1] slope = {2}> {
            c = Clip(x, low) l = LeakyRelu<alpha = 0.5>(c) y = PRelu(l, slope) }""",
        {"x": np.array([-1, -0.05, 0, 3])},
        [{"pass": "convert-opset", "opset": 11}],
    ),
    "a function that is no longer expanded": (
        18,
        "(double[2] x) => (double[2] y) { y = LeakyRelu(x) }",
        {"x": np.array([-1.0, 3])},
        [{"pass": "convert-opset", "opset": 19}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_avoids_the_fault(tmp_path, name):
    opset, graph, feed, passes = CASES[name]
    source = save_model(tmp_path, f'<ir_version: {10 if opset > 19 else 8}, opset_import: ["" : {opset}]> g {graph}')
    result = optimize(source, passes=passes)
    assert_same_outputs(source, result, [feed] * 2, [NEWEST] if opset > 19 else RUNTIMES)
    assert optimize(result, passes=passes).read_bytes() == result.read_bytes()


def test_fp16_leaves_no_transpose_that_crashes_the_optimizer(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[N,4,6] x) => (float[4,N,2] y) {
        s = LayerNormalization(x, g, g) t = Transpose<perm = [1, 0, 2]>(s) m = MatMul(t, w) y = Sin(m) }"""
    source = save_model(tmp_path, text, {"w": normal(6, 2) / 4, "g": normal(6) / 2})
    assert_same_outputs(source, optimize(source, "--pipeline", "fp16"), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("op", ["Min", "Max"])
def test_a_broadcasting_extreme_of_float16_overwrites_nothing(tmp_path, op):
    text = f"""<ir_version: 8, opset_import: ["" : 18]> g (float16[N,2] x) => (float16[N,2] y, float16[N,2] z) {{
        y = Neg(x) z = {op}(y, bounds) }}"""
    source = save_model(tmp_path, text, {"bounds": np.array([[0.25, -0.5]], np.float16)})
    result, feed = optimize(source), {"x": normal(300, 2, dtype=np.float16)}
    assert count_operators(result)["Cast"] == 2
    for runtime in RUNTIMES:
        np.testing.assert_equal(runtime.run(result, feed), NEWEST.run(source, feed))
    assert count_operators(optimize(source, "--target", "ort-1.20"))["Cast"] == 0


def test_an_extreme_of_float16_and_a_scalar_overwrites_nothing(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18]> g (float16[N,M] x) => (float16[N,M] y, float16[N,M] z) {
        y = Neg(x) z = Min(y, bound) }"""
    source = save_model(tmp_path, text, {"bound": np.array(0.25, np.float16)})
    result, feed = optimize(source), {"x": normal(3_000, 1, dtype=np.float16)}
    # The overwriting may go unnoticed.
    assert [tensor.dims for tensor in onnx.load(result).graph.initializer] == [[1, 1]]
    for runtime in RUNTIMES:
        np.testing.assert_equal(runtime.run(result, feed), NEWEST.run(source, feed))


def test_a_weight_that_the_runtime_fuses_in_the_source_is_left_to_it(tmp_path):
    text = f"""<ir_version: 8, opset_import: ["" : 17]> g (float[N,4] x) => (float[N,2] y) {WEIGHT} {{
        d = DequantizeLinear(w, scale, zero) i = Identity(d) y = MatMul(x, i) }}"""
    assert count_operators(optimize(save_model(tmp_path, text))) == {"DequantizeLinear": 1, "MatMul": 1}


def test_one_workaround_does_not_undo_another(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21]> g (int8[2,4] x) => (float[1,2,2] y)
        <float scale = {0.125}, int8 zero = {0}, float[1,1,1] factor = {3}> {
        d = DequantizeLinear(x, scale, zero) m = Mul(factor, d) y = MatMul(m, w) }"""
    source = save_model(tmp_path, text, {"w": normal(4, 2)})
    assert_same_outputs(source, optimize(source, passes=["fit-target"]), [{"x": CODES.astype(np.int8)}], [NEWEST])


def two_branches(inner, outer):
    branch = f"g () => (float[N,2] u) {inner} {{ d = DequantizeLinear(w, scale, zero) u = MatMul(x, d) }}"
    negated = branch.replace("u = MatMul(x, d)", "p = MatMul(x, d) u = Neg(p)")
    return f"""<ir_version: 8, opset_import: ["" : 17]> g (float[N,4] x, bool c) => (float[N,2] y) {outer} {{
        y = If(c) <then_branch = {branch}, else_branch = {negated}> }}"""


def test_a_quantized_weight_in_each_branch_is_fused_as_in_the_source(tmp_path):
    source = save_model(tmp_path, two_branches(WEIGHT, ""))
    feeds = [{"x": normal(3, 4), "c": np.array(c)} for c in (True, False)]
    np.testing.assert_equal(NEWEST.run_all(optimize(source), feeds, True), NEWEST.run_all(source, feeds, True))


def test_a_quantized_weight_that_branches_share_is_stored_once_and_loads(tmp_path):
    source = save_model(tmp_path, two_branches("", WEIGHT))
    result = optimize(source)
    assert_same_outputs(source, result, [{"x": normal(3, 4), "c": np.array(c)} for c in (True, False)])
    assert not any(branch.g.initializer for branch in onnx.load(result).graph.node[0].attribute)


def test_a_split_of_a_short_axis_runs_on_the_named_release(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18]> g (float[N] x) => (float[?] a, float[?] b) {
        a, b = Split<num_outputs = 2>(x) }"""
    got = OLDEST.run(optimize(save_model(tmp_path, text), "--target", "ort-1.16"), {"x": np.ones(1, np.float32)})
    assert (got["a"].tolist(), got["b"].tolist()) == ([1], [])


def test_a_float16_skip_norm_in_standard_operators_loads_where_the_source_did(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float16[2,3,4] x, float16[2,3,4] skip, float16[4] w) => (float16[2,3,4] y) {
        y = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, w) }"""
    source = save_model(tmp_path, text)
    assert_same_outputs(source, optimize(source, "--target", "onnx"), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "node", ["LayerNormalization(x, w, w)", 'ScatterElements<axis = 1, reduction = "max">(x, places, x)']
)
def test_float16_that_the_named_release_gets_wrong_is_computed_in_float(tmp_path, node):
    opset = 17 if node.startswith("Layer") else 18
    text = f'<ir_version: 8, opset_import: ["" : {opset}]> g (float16[1,2] x) => (float16[1,2] y) {{ y = {node} }}'
    source = save_model(tmp_path, text, {"w": normal(2, dtype=np.float16), "places": np.array([[1, 0]])})
    result = optimize(source, "--target", "ort-1.16")
    assert count_operators(result)["Cast"] >= 2
    assert_same_outputs(source, result, rtol=1e-2, atol=1e-2)
    assert count_operators(optimize(source, "--target", "ort"))["Cast"] == 0
