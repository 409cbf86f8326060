"""Fused norms and activations give the source's values."""

import onnxruntime
import pytest

from harness import assert_same_outputs, count_operators, normal, optimize, save_model

DEVIATION = """mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) q = Pow(d, two) v = ReduceMean<axes = [-1]>(q)
    e = Add(v, eps) r = Sqrt(e)"""
RMS = """q = Mul(s, s) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(s, r)
    g = Add(one, w) m = Mul(n, g)"""
GELU = "z = Add(x, b) s = Div(z, root2) e = Erf(s) a = Add(e, one) m = Mul(z, a) y = Div(m, two)"
CASES = {
    "BiasGelu": GELU,
    "FastGelu": """q = Mul(x, x) p = Mul(q, x) c = Mul(p, cubic) s = Add(x, c) l = Mul(s, linear)
        t = Tanh(l) a = Add(t, one) h = Div(x, two) y = Mul(h, a)""",
    "QuickGelu": "s = Mul(x, root2) g = Sigmoid(s) y = Mul(x, g)",
    "LayerNormalization": f"{DEVIATION} n = Div(d, r) s = Mul(n, w) t = Add(s, b) y = Mul(t, root2)",
    "SimplifiedLayerNormalization": f"s = Identity(x) {RMS} y = Add(m, b)",
    "SkipLayerNormalization": """a = Relu(x) c = Add(a, b) s = Add(c, x)
        n = LayerNormalization(s, w, b) y = Mul(n, s)""",
    "SkipSimplifiedLayerNormalization": f"a = Relu(x) c = Add(a, b) s = Add(c, x) {RMS} y = Mul(m, s)",
    "FusedMatMul": """t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(t, x) h = Div(p, two)
        y = MatMul(x, h)""",
}


def save(folder, body):
    text = f"""<ir_version: 8, opset_import: ["" : 17]> g (float[B,S,8] x) => (float[B,S,8] y)
        <float one = {{1}}, float two = {{2}}, float root2 = {{1.4142135}}, float eps = {{0.01}},
         float cubic = {{0.044715}}, float linear = {{0.7978846}}> {{ {body} }}"""
    return save_model(folder, text, {"w": normal(8), "b": normal(8, seed=1)})


@pytest.mark.parametrize("operator", CASES)
def test_fused_operator(tmp_path, operator):
    source = save(tmp_path, CASES[operator])
    result = optimize(source, "--provider", "cuda" if "Skip" in operator else "cpu")
    assert count_operators(result)[operator] == 1
    assert_same_outputs(source, result)


@pytest.mark.parametrize(
    "body",
    [
        """trips = Constant<value_int = 3>() y = Loop(trips, "", x) <body = b (int64 i, bool go, float[B,S,8] X)
            => (bool on, float[B,S,8] Y) { on = Identity(go) BODY }>""",
        "y = Scan(x) <num_scan_inputs = 1, body = b (float[S,8] X) => (float[S,8] Y) { BODY }>",
    ],
    ids=["Loop", "Scan"],
)
def test_fusion_inside_a_body(tmp_path, body):
    inner = GELU.replace("(x,", "(X,").replace("y =", "Y =")
    source = save(tmp_path, body.replace("BODY", inner))
    result = optimize(source)
    assert count_operators(result)["Erf"] == 0
    assert_same_outputs(source, result)


def test_a_norm_without_bias_and_with_two_readers_loads_on_every_runtime(tmp_path):
    source = save(tmp_path, f"{DEVIATION} n = Div(d, r) a = Relu(n) y = Add(n, a)")
    result = optimize(source)
    assert count_operators(result)["LayerNormalization"] == 1
    assert_same_outputs(source, result)


def test_the_runtime_does_not_fuse_a_residual_sum_that_is_kept_apart(tmp_path):
    source = save(tmp_path, "a = Relu(x) s = Add(a, x) y = LayerNormalization(s, w, b)")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    for model, fused in ((source, 1), (optimize(source), 0)):
        onnxruntime.InferenceSession(model, options)
        assert count_operators(tmp_path / "loaded.onnx")["SkipLayerNormalization"] == fused
