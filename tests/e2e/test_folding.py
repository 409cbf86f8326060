"""Constant folding against ONNX's backend node tests, and folded scales and shifts against ONNX Runtime."""

from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness import assert_same_outputs, count_operators, normal, optimize, save_model
from tests.e2e.backend_cases import backend_cases

# The operators that the evaluator has.
OPERATORS = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
Celu Clip Compress Concat ConstantOfShape Cos Cosh CumSum DepthToSpace Div Einsum Elu Equal Erf Exp Expand EyeLike
Flatten Floor Gather GatherElements GatherND Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul Max Mean Min Mish Mod Mul Neg NonZero Not OneHot Or Pad
Pow PRelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
ReduceSum ReduceSumSquare Relu Reshape Round Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh
Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh ThresholdedRelu Tile TopK
Transpose Trilu Unsqueeze Where Xor
"""


def with_constant_inputs(cases, opset):
    """One model that holds all the cases side by side, each under its own name."""
    whole = onnx.GraphProto(name="cases")
    for case in cases:
        graph = onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        whole.node.extend(graph.node)
        whole.output.extend(graph.output)
        for declared, value in zip(graph.input, case.data_sets[0][0], strict=True):
            whole.initializer.append(numpy_helper.from_array(value, declared.name))
    return onnx.helper.make_model(whole, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=13)


def folded_outputs(model):
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def test_backend_node_tests_fold_to_their_expected_values(tmp_path):
    by_opset = defaultdict(list)
    for case in backend_cases():
        if "_expanded" not in case.name and case.model.graph.node[0].op_type in OPERATORS.split():
            by_opset[max(case.model.opset_import[0].version, 7)].append(case)
    folded, left = [], []
    for opset, cases in by_opset.items():
        onnx.save(with_constant_inputs(cases, opset), tmp_path / "cases.onnx")
        passes = [{"pass": "simplify", "max_growth": "1GB"}]
        constants = folded_outputs(onnx.load(optimize(tmp_path / "cases.onnx", "--target", "onnx", passes=passes)))
        for case in cases:
            names = [f"{case.name}/{output.name}" for output in case.model.graph.output]
            (folded if set(names) <= set(constants) else left).append(case)
            for name, value in zip(names, case.data_sets[0][1], strict=True):
                if name in constants:
                    assert_same_array(numpy_helper.to_array(constants[name]), value, case)
    print(f"{len(folded)} folded, {len(left)} left:", *sorted(case.name for case in left))
    assert {case.model.graph.node[0].op_type for case in left} <= {case.model.graph.node[0].op_type for case in folded}
    assert len(folded) > 0.8 * (len(folded) + len(left))


def assert_same_array(got, expected, case):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, expected, err_msg=case.name)
    else:
        np.testing.assert_allclose(got.astype(float), expected.astype(float), case.rtol, case.atol, err_msg=case.name)


HEAD = '<ir_version: 8, opset_import: ["" : 17]> g '
NORM = {"gamma": normal(6), "beta": normal(6, seed=1), "mean": normal(6, seed=2), "var": normal(6, seed=3) ** 2 + 0.1}
CHANNELS = {"s": normal(4, 1, 1), "t": normal(4, 1, 1, seed=1), "u": normal(1, 6, 1, 1)}


@pytest.mark.parametrize(
    ("graph", "weights", "operators"),
    [
        pytest.param(
            """(float[n,4,5,5] x) => (float[n,6,3,3] y) { a = Sub(x, t)  b = Div(a, s)  c = Conv<group = 2>(b, w)
               d = BatchNormalization(c, gamma, beta, mean, var)  y = Sub(u, d) }""",
            {"w": normal(6, 2, 3, 3), **NORM, **CHANNELS},
            {"Conv": 1},
            id="grouped-conv",
        ),
        pytest.param(
            """(float[n,4,5,5] x) => (float[n,6,7,7] y) { a = Mul(x, s)  c = ConvTranspose<group = 2>(a, w, beta)
               d = BatchNormalization(c, gamma, beta, mean, var)  y = Mul(d, u) }""",
            {"w": normal(4, 3, 3, 3), **NORM, **CHANNELS},
            {"ConvTranspose": 1},
            id="grouped-conv-transpose",
        ),
        pytest.param(
            """(float[n,6] x) => (float[n,6] y) { a = BatchNormalization(x, gamma, beta, mean, var)
               b = Gemm<alpha = 0.5, beta = 3.0, transB = 1>(a, w, mean)
               c = BatchNormalization(b, var, mean, beta, var)
               d = Relu(c)  e = MatMul(d, w)  f = Add(e, beta)  y = Div(f, var) }""",
            {"w": normal(6, 6), **NORM},
            {"Gemm": 2, "Relu": 1},
            id="gemm",
        ),
        pytest.param(
            """(float[n,6,2,2] x) => (float[n,6,2,2] y) {
               a = BatchNormalization(x, gamma, beta, mean, var)  b = Mul(a, u)  y = Add(b, u) }""",
            {**NORM, **CHANNELS},
            {"BatchNormalization": 1},
            id="batch-norm",
        ),
        pytest.param(
            """(float[n,3,700] x) => (float[n,3,1100] y) { norm = ReduceL2<axes = [1]>(v)  unit = Div(v, norm)
               w = Transpose(unit)  a = MatMul(x, w)  b = Add(a, bias)  y = Mul(b, gain) }""",
            {"v": normal(1100, 700), "bias": normal(1100), "gain": normal(1100, seed=1)},
            {"MatMul": 1, "Add": 1},
            id="streamed-weight-norm",
        ),
    ],
)
def test_scales_and_shifts_fold_into_weights(tmp_path, graph, weights, operators):
    source = save_model(tmp_path, HEAD + graph, weights)
    result = optimize(source, passes=["simplify"])
    assert count_operators(result) == operators
    assert_same_outputs(source, result, atol=1e-4)
