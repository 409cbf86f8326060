"""fp16, fp32, int8 and int4 on ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from harness import (
    NEWEST,
    OLDEST,
    assert_same_outputs,
    count_operators,
    normal,
    optimize,
    ortopt,
    random_feed,
    save_model,
)

HEAD = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]> g '


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(model).graph.initializer}


def error(source, result, feed=None, runtime=NEWEST):
    """The largest root-mean-square error of an output, relative to that output's size."""
    feed = feed or random_feed(source, n=5)
    expected, got = NEWEST.run(source, feed), runtime.run(result, feed)
    assert [(x.dtype, x.shape) for x in got.values()] == [(x.dtype, x.shape) for x in expected.values()]
    norm = np.linalg.norm
    return np.max([norm(got[key].astype(float) - x) / norm(x.astype(float)) for key, x in expected.items()])


def test_fp16_keeps_large_squares_positions_and_masks_right(tmp_path):
    text = """(float[n,4,64] x, int64[n,4,1] at, int64[n,1,4] seen)
        => (float[n,4,4] y, float[n,4,64] z, float[n,4,64] c)
        <float two = {2}, float one = {1}, float epsilon = {1e-12}, float lowest = {-3.4028235e38}> {
        h = MatMul(x, w)  squares = Pow(h, two)  mean = ReduceMean<axes = [-1]>(squares)  safe = Add(mean, epsilon)
        root = Sqrt(safe)  z = Div(h, root)
        position = Cast<to = 1>(at)  angle = Mul(position, frequency)  cosine = Cos(angle)  c = Add(cosine, z)
        kept = Cast<to = 1>(seen)  hidden = Sub(one, kept)  mask = Mul(hidden, lowest)
        scores = MatMul(z, k)  masked = Add(scores, mask)  y = Softmax(masked) }"""
    weights = {"w": normal(64, 64) * 100, "k": normal(64, 4) / 8, "frequency": normal(64)}
    source = save_model(tmp_path, HEAD + text, weights)
    result = optimize(source, passes=["fp16"])
    assert [weights_of(result)[name].dtype for name in weights] == [np.float16, np.float16, np.float32]
    feed = {"x": normal(1, 4, 64), "at": np.array([[[0], [2049], [70001], [5]]]), "seen": np.array([[[1, 0, 1, 1]]])}
    for runtime in (NEWEST, OLDEST):
        assert error(source, result, feed, runtime) < 2e-3
    assert np.isfinite(NEWEST.run(result, feed | {"seen": np.zeros((1, 1, 4), np.int64)})["y"]).all()


BRANCHES = """(float[n,64] x, bool first) => (float[n,48] y) { y = If(first) <
    then_branch = a () => (float[n,48] p) { p = MatMul(x, w) },
    else_branch = b () => (float[n,48] q) { r = Relu(x)  q = MatMul(r, w) }> }"""


@pytest.mark.parametrize(("name", "limit"), [("fp16", 1e-3), ("int8", 0.03), ("int4", 0.1)])
def test_branches_keep_sharing_their_weight(tmp_path, name, limit):
    source = save_model(tmp_path, HEAD + BRANCHES, {"w": normal(64, 48)})
    result = optimize(source, passes=[name])
    large = [array for array in weights_of(result).values() if array.size > 1000]
    assert len(large) == 1 and large[0].itemsize < 4
    for first in (True, False):
        for runtime in (NEWEST, OLDEST):
            assert error(source, result, {"x": normal(5, 64), "first": np.array(first)}, runtime) < limit


LOOP = """(float[n,8] x) => (float[n,8] y, float[3,n,8] all) <int64 trips = {3}> { y, all = Loop(trips, "", x) <
    body = b (int64 i, bool go, float[n,8] v) => (bool on, float[n,8] next, float[n,8] seen) {
      on = Identity(go)  seen = MatMul(v, w)  list = SequenceConstruct(seen)  zero = Constant<value = int64 {0}>()
      same = SequenceAt(list, zero)  next = Tanh(same) }> }"""


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_fp16_and_back_through_a_loop(tmp_path, keep_io_types):
    source = save_model(tmp_path, HEAD + LOOP, {"w": normal(8, 8).astype(np.float16).astype(np.float32) / 4})
    half = optimize(source, passes=[{"pass": "fp16", "keep_io_types": keep_io_types}])
    graph = onnx.load(half).graph
    io_types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    assert io_types == {TensorProto.FLOAT if keep_io_types else TensorProto.FLOAT16}
    assert weights_of(half)["w"].dtype == np.float16
    back = optimize(half, passes=[{"pass": "fp32", "keep_io_types": False}])
    assert count_operators(back) == count_operators(source)
    assert_same_outputs(source, back)


PRODUCTS = """(float[n,3,100] x, float[n,100] m, int64[n,2] ids)
    => (float[n,3,40] y, float[n,100] z, float[40,40] t, float[n,2,64] e) {
    p = MatMul(x, w)  y = Add(p, b)  g = Gemm<alpha = 0.5, beta = 2.0>(m, w, b)  z = Gemm<transB = 1>(g, w)
    t = Gemm<transA = 1>(g, rows)  e = Gather(table, ids) }"""
PRODUCT_WEIGHTS = {"w": normal(100, 40), "b": normal(40), "rows": normal(5, 40), "table": normal(50, 64)}


@pytest.mark.parametrize("target", ["auto", "onnx"])
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.025), ({"weight_type": "uint8"}, 0.02), ({"per_channel": False}, 0.04)]
)
def test_int8_products_and_lookups(tmp_path, target, options, limit):
    source = save_model(tmp_path, HEAD + PRODUCTS, PRODUCT_WEIGHTS)
    result = optimize(source, "--target", target, passes=[{"pass": "int8", **options}])
    assert count_operators(result)["MatMulInteger" if target == "onnx" else "DynamicQuantizeMatMul"] == 4
    weights = weights_of(result)
    assert weights["table_quantized"].dtype == np.int8
    assert weights["w_quantized"].dtype == np.uint8 or np.abs(weights["w_quantized"]).max() == 64
    for runtime in (NEWEST, OLDEST):
        assert error(source, result, runtime=runtime) < limit


@pytest.mark.parametrize("name", ["fp16", "int8", "int4"])
def test_a_folded_transpose_converts_like_a_stored_one(tmp_path, name):
    head, weight = HEAD + "(float[n,3,640] x) => (float[n,3,1100] y)", normal(1100, 640)
    lazy = save_model(tmp_path, head + "{ w = Transpose(v)  y = MatMul(x, w) }", {"v": weight}, "lazy.onnx")
    stored = save_model(tmp_path, head + "{ y = MatMul(x, w) }", {"w": weight.T.copy()}, "stored.onnx")
    got, expected = (weights_of(optimize(source, passes=["simplify", name])) for source in (lazy, stored))
    assert got
    np.testing.assert_equal(got, expected)


@pytest.mark.parametrize(
    ("name", "operand", "operator", "limit"),
    [
        ("int8", "", "QAttention", 0.05),
        ("int8", "extra", "DynamicQuantizeMatMul", 0.05),
        ("int4", "", "MatMulNBits", 0.2),
    ],
)
def test_fused_attention_is_quantized(tmp_path, name, operand, operator, limit):
    text = f"""(float[n,4,32] x, int32[n,4] mask, float[n,2,4,4] extra) => (float[n,4,32] y) {{
        y = com.microsoft.Attention<num_heads = 2, scale = 0.2>(x, w, b, mask, "", {operand or '""'}) }}"""
    source = save_model(tmp_path, HEAD + text, {"w": normal(32, 96) / 6, "b": normal(96) / 6})
    result = optimize(source, passes=[name])
    assert count_operators(result)[operator] == 1
    feed = random_feed(source) | {"mask": np.array([[1, 1, 1, 1], [0, 1, 1, 0]], np.int32)}
    for runtime in (NEWEST, OLDEST):
        assert error(source, result, feed, runtime) < limit


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.14), ({"symmetric": False, "block_size": 16}, 0.12), ({"bits": 8}, 0.01)]
)
def test_int4_products_and_lookups(tmp_path, options, limit):
    source = save_model(tmp_path, HEAD + PRODUCTS, PRODUCT_WEIGHTS)
    result = optimize(source, "--target", "ort", passes=[{"pass": "int4", **options}])
    operators = count_operators(result)
    assert (operators["MatMulNBits"], operators["GatherBlockQuantized"], operators["Gemm"]) == (3, 1, 1)
    assert "Reshape" not in operators
    assert error(source, result) < limit


@pytest.mark.parametrize("target", ["auto", "ort-1.16", "onnx"])
def test_int4_with_zero_points_is_right_on_the_oldest_runtime(tmp_path, target):
    # An odd number of blocks, whose zero points 1.16 would misread.
    source = save_model(tmp_path, HEAD + PRODUCTS, PRODUCT_WEIGHTS)
    result = optimize(source, "--target", target, passes=[{"pass": "int4", "symmetric": False, "block_size": 16}])
    assert weights_of(result)["w_Q4"].dtype == np.uint8
    assert error(source, result, runtime=OLDEST) < 0.14


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_search_beats_plain_rounding(tmp_path, symmetric, dtype):
    # Several panels of columns, and a last block that is not full.
    weight = normal(150, 1100, dtype=dtype)
    weight[:, 7] = 0
    kind = "float" if dtype == np.float32 else "float16"
    source = save_model(
        tmp_path, HEAD + f"({kind}[n,150] x) => ({kind}[n,1100] y) {{ y = MatMul(x, w) }}", {"w": weight}
    )
    searched, plain = (
        error(source, optimize(source, "--target", "ort", passes=[step]), {"x": np.eye(150, dtype=dtype)})
        for step in ({"pass": "int4", "symmetric": symmetric, "search": search} for search in (True, False))
    )
    assert searched < 0.97 * plain < 0.09


def with_large_channels(folder, row_size):
    gain, weight = np.ones(64, np.float32), normal(64, 200)
    gain[[3, 40]] = 50
    weight[[3, 40]] *= row_size
    text = "(float[n,64] x) => (float[n,200] y) { h = LayerNormalization(x, gain)  y = MatMul(h, w) }"
    return save_model(folder, HEAD + text, {"w": weight, "gain": gain})


def test_int4_spends_its_precision_on_the_channels_that_a_norm_makes_large(tmp_path):
    source = with_large_channels(tmp_path, 1)
    plain = error(source, optimize(source, passes=[{"pass": "int4", "search": False}]))
    assert error(source, optimize(source, passes=["int4"])) < plain / 3


@pytest.mark.parametrize("target", ["auto", "onnx"])
def test_int8_smooths_the_channels_that_a_norm_makes_large(tmp_path, target):
    source = with_large_channels(tmp_path, 0.02)
    plain = error(source, optimize(source, "--target", target, passes=[{"pass": "int8", "smooth": False}]))
    assert error(source, optimize(source, "--target", target, passes=["int8"])) < plain / 3


def test_int4_stores_a_tied_table_once(tmp_path):
    text = "(int64[n,2] ids) => (float[n,2,90] y) { e = Gather(table, ids)  h = Relu(e)  y = MatMul(h, head) }"
    source = save_model(tmp_path, HEAD + text, {"table": normal(90, 64), "head": normal(90, 64).T.copy()})
    result = optimize(source, passes=["simplify", {"pass": "int4", "embeddings": True}])
    assert sum(array.nbytes for array in weights_of(result).values()) < 90 * 64
    assert error(source, result) < 0.15


def test_int4_refuses_a_weight_that_is_not_finite(tmp_path):
    weight = normal(64, 48)
    weight[40, 3] = np.inf
    source = save_model(tmp_path, HEAD + BRANCHES, {"w": weight})
    done = ortopt(source, "-o", tmp_path / "out.onnx", "--passes", "int4", status=1)
    assert "weight 'w' has an infinity" in done.stderr
    assert not (tmp_path / "out.onnx").exists()
