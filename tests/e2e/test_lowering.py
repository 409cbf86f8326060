"""Each of ONNX Runtime's own operators, spelled out in standard ones, gives what its kernel gives."""

import math

import numpy as np
import onnx
import pytest

from harness import NEWEST, OLDEST, assert_close, assert_same_outputs, count_operators, normal, optimize, save_model

B, S, PAST, H, D = 2, 3, 2, 2, 16
X = normal(B, S, H * D)
VECTOR = normal(H * D)
IMAGE = normal(1, 4, 5, 5)
ANGLES = normal(12, D // 2)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
KV = {"k": normal(B, S, H * D, seed=1), "v": normal(B, S, H * D, seed=2)}
CACHE = {"pk": normal(B, H, PAST, D), "pv": normal(B, H, PAST, D, seed=1)}
PROJECTION = {"w": normal(H * D, 3 * H * D) / 6, "b": normal(3 * H * D)}
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]], np.int32)


def ints(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32).reshape(-1)


def nbits(k, bits=4, attributes="", **extra):
    blocks = -(-k // 16)
    node = f"y = MatMulNBits<K={k}, N=4, bits={bits}, block_size=16 {attributes}>"
    return node, {"x": normal(B, S, k), "w": ints(4, blocks, 2 * bits), "s": normal(4 * blocks) / 2**bits, **extra}


def grouped(attributes, inputs, tokens=S, past=PAST, batch=1, room=0, **extra):
    """Two query heads share one key head. `room` is the unused length of the cache."""
    operands = {
        "x": normal(batch, tokens, H * D),
        "k": normal(batch, tokens, D),
        "v": normal(batch, tokens, D, seed=1),
        "pk": np.pad(normal(batch, 1, past, D), [(0, 0), (0, 0), (0, room), (0, 0)]),
        "pv": np.pad(normal(batch, 1, past, D, seed=1), [(0, 0), (0, 0), (0, room), (0, 0)]),
        "last": i32(*[past + tokens - 1] * batch),
        "total": np.array(past + tokens, np.int32),
    }
    return f"y, a, b = GroupQueryAttention<num_heads=2, kv_num_heads=1 {attributes}>({inputs})", operands | extra


def case(made, inputs):
    return f"{made[0]}({inputs})", made[1]


QUANTIZED = {"x": ints(2, 4, 3, 3), "s": np.float32(0.05), "z": np.uint8(120), "t": np.float32(0.07)}
INTEGER_WEIGHTS = {"w": ints(H * D, 4, low=-60, high=60, dtype=np.int8), "s": np.abs(normal(4)) / 60, "b": normal(4)}
RAGGED = normal(2, 1, 7, D) * (np.arange(7)[:, None] < i32(4, 2).reshape(2, 1, 1, 1))
SMALL_CODES = ints(H * D, 3 * H * D, low=-3, high=3, dtype=np.int8)
GQA = "x, k, v, pk, pv, last, total"

# A node, and its operands: `x` is the model's input, and the others are initializers.
CASES = {
    "gelu": ("y = Gelu(x)", {"x": X}),
    "bias-gelu": ("y = BiasGelu(x, b)", {"x": X, "b": VECTOR}),
    "fast-gelu": ("y = FastGelu(x, b)", {"x": X, "b": VECTOR}),
    "quick-gelu": ("y = QuickGelu(x)", {"x": X}),
    "layer-norm": ("y, m, d = .LayerNormalization<axis=1>(x, s, s)", {"x": X, "s": X[0]}),
    "rms-norm": ("y = .SimplifiedLayerNormalization<epsilon=0.1>(x, s)", {"x": X, "s": VECTOR}),
    "skip-norm": ('y, "", "", t = SkipLayerNormalization(x, k, s, s, s)', {"x": X, "k": KV["k"], "s": VECTOR}),
    "skip-rms": ('y, "", "", t = SkipSimplifiedLayerNormalization(x, k, s, s)', {"x": X, "k": KV["k"], "s": VECTOR}),
    "embed-norm": (
        "y, n = EmbedLayerNormalization(x, m, w, w, w, s, s, m)",
        {"x": ints(B, S, high=9, dtype=np.int32), "m": MASK[:, 2:], "w": normal(9, H * D), "s": VECTOR},
    ),
    "matmul": ("y = FusedMatMul<transB=1, alpha=0.5>(x, k)", {"x": X, "k": KV["k"]}),
    "matmul-batch": (
        "y = FusedMatMul<transA=1, transBatchA=1>(x, k)",
        {"x": normal(4, 2, 3, 5), "k": normal(2, 3, 4, 6)},
    ),
    "gemm": ('y = FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.2>(x, w)', {"x": X[0], "w": X[1]}),
    "conv": (
        'y = FusedConv<pads=[1,1,1,1], activation="Clip", activation_params=[0.0, 2.0]>(x, w, b, x)',
        {"x": IMAGE, "w": normal(4, 4, 3, 3), "b": normal(4)},
    ),
    "rotary": ("y = RotaryEmbedding(x, p, cos, sin)", {"x": X, "p": ints(B, S, high=12, dtype=np.int64), **ROTARY}),
    "rotary-partial": (
        "y = RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=16>(x, p, cos, sin)",
        {"x": X, "p": np.array([4]), **ROTARY},
    ),
    "attention": ("y = Attention<num_heads=2>(x, w, b, m)", {"x": X, **PROJECTION, "m": i32(3, 2)}),
    "attention-range": ("y = Attention<num_heads=2>(x, w, b, m)", {"x": X, **PROJECTION, "m": i32(3, 2, 1, 0)}),
    "attention-past": (
        "y, n = Attention<num_heads=2, unidirectional=1>(x, w, b, m, p)",
        {"x": X, **PROJECTION, "m": MASK, "p": np.stack(list(CACHE.values()))},
    ),
    "mha-bias": (
        'y = MultiHeadAttention<num_heads=2, scale=0.1>(x, k, v, b, "", a)',
        {"x": X, **KV, "b": PROJECTION["b"], "a": normal(B, 1, S, S)},
    ),
    "mha-causal": ("y = MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v)", {"x": X, **KV}),
    "mha-cross": ('y = MultiHeadAttention<num_heads=2>(x, pk, pv, "", m)', {"x": X, **CACHE, "m": MASK[:, :2]}),
    "mha-past": (
        'y, a, b = MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v, "", m, "", pk, pv)',
        {"x": X, **KV, "m": MASK, **CACHE},
    ),
    "gqa-prompt": grouped("", GQA, past=0, batch=2),
    "gqa-chunk": grouped(", do_rotary=1, softcap=2.0", f"{GQA}, cos, sin", **ROTARY),
    "gqa-ragged": grouped(", local_window_size=3", GQA, tokens=1, past=4, batch=2, room=3, last=i32(4, 2),
                          pk=RAGGED, pv=-RAGGED),
    "gqa-packed": grouped(", smooth_softmax=1", 'x, "", "", pk, pv, last, total', x=normal(1, S, 4 * D)),
    "gqa-sink": grouped("", f'{GQA}, "", "", "", a2, sink', a2=normal(1, 1, S, S + PAST), sink=normal(H)),
    "nbits": case(nbits(40), "x, w, s"),
    "nbits-odd": case(nbits(40, 4, ", accuracy_level=1", z=ints(8), b=normal(4)), 'x, w, s, z, "", b'),
    "nbits-8": case(nbits(32, 8, z=ints(8)), "x, w, s, z"),
    "nbits-2": case(nbits(64, 2), "x, w, s"),
    "nbits-order": case(nbits(32, z=normal(8) + 8, g=ints(32, high=2, dtype=np.int32)), "x, w, s, z, g"),
    "gather-blocks": (
        "y = GatherBlockQuantized<block_size=16>(w, x, s, z)",
        {"x": ints(B, S, high=5, dtype=np.int64), "w": ints(5, 16), "s": normal(5, 2), "z": ints(5, 1)},
    ),
    "dynamic-matmul": ('y = DynamicQuantizeMatMul(x, w, s, "", b)', {"x": X, **INTEGER_WEIGHTS}),
    "integer-matmul": (
        'y = MatMulIntegerToFloat(x, w, t, s, z, "", b)',
        {**QUANTIZED, "x": ints(S, H * D), **INTEGER_WEIGHTS},
    ),
    "q-gemm": (
        "y = QGemm(x, t, z, w, s, wz)",
        {**QUANTIZED, "x": ints(S, H * D), **INTEGER_WEIGHTS, "wz": np.zeros(4, np.int8)},
    ),
    "q-attention": (
        'y = QAttention<num_heads=2>(x, w, b, s, s, "", z)',
        {**QUANTIZED, "x": ints(B, S, H * D), "w": SMALL_CODES, "b": PROJECTION["b"]},
    ),
    "q-add": ("y = QLinearAdd(x, s, z, x, s, z, t, z)", QUANTIZED),
    "q-concat": ("y = QLinearConcat<axis=1>(t, z, x, s, z, x, t, z)", QUANTIZED),
    "q-pool": ("y = QLinearGlobalAveragePool<channels_last=0>(x, s, z, t, z)", QUANTIZED),
    "q-sigmoid": ("y = QLinearSigmoid(x, s, z, t, z)", QUANTIZED),
}  # fmt: skip


def build(folder, node, operands, opset):
    """Returns the model and its feed. An operator with a leading dot is in the standard domain."""
    outputs, call = node.split(" = ")
    x = operands["x"]
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    shape = ",".join(["batch", "tokens"][: x.ndim - 1] + [str(size) for size in x.shape[min(2, x.ndim - 1) :]])
    results = ", ".join(name for name in outputs.split(", ") if name != '""')
    call = call[1:] if call.startswith(".") else f"com.microsoft.{call}"
    text = f"""<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>
        g ({element}[{shape}] x) => ({results}) {{ {outputs} = {call} }}"""
    path = save_model(folder, text, {name: np.asarray(value) for name, value in operands.items() if name != "x"})
    model = onnx.load(path)
    for output, value in zip(model.graph.output, NEWEST.run(path, {"x": x}).values(), strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * value.ndim))
    onnx.save(model, path)
    return path, {"x": x}


@pytest.mark.parametrize("name", CASES)
def test_contrib_operator_becomes_standard(tmp_path, name):
    source, feed = build(tmp_path, *CASES[name], opset=11 if len(name) % 2 or name == "layer-norm" else 18)
    result = optimize(source, "--target", "onnx", passes=["fit-target"])
    onnx.checker.check_model(result, full_check=True)
    assert [opset.domain for opset in onnx.load(result).opset_import] == [""]
    assert_same_outputs(source, result, [feed])


@pytest.mark.parametrize(
    ("name", "stays"),
    [
        ("nbits-odd", True),
        ("skip-rms", True),
        ("nbits-8", False),
        ("mha-bias", False),
        ("mha-cross", False),
        ("gqa-chunk", False),
    ],
)
def test_form_that_the_oldest_release_gets_wrong_is_fitted(tmp_path, name, stays):
    source, feed = build(tmp_path, *CASES[name], opset=17)
    result = optimize(source, "--target", "ort-1.16", passes=["fit-target"])
    assert (count_operators(source).keys() <= count_operators(result).keys()) == stays
    assert_same_outputs(source, result, [feed])


@pytest.mark.parametrize("target", ["auto", "ort"])
def test_packed_zero_points_beside_a_group_index_are_unpacked(tmp_path, target):
    node, operands = CASES["nbits-order"]
    codes = ints(4, 2, high=16)
    (tmp_path / "reference").mkdir()
    reference, feed = build(tmp_path / "reference", node, operands | {"z": codes.ravel().astype(np.float32)}, 17)
    source, _ = build(tmp_path, node, operands | {"z": codes[:, 0] | codes[:, 1] << 4}, 17)
    result = optimize(source, "--target", target)
    assert "MatMul" not in count_operators(result)
    assert_same_outputs(reference, result, [feed], runtimes=[NEWEST])


@pytest.mark.parametrize(("bits", "target"), [(4, "auto"), (4, "ort-1.16"), (8, "auto")])
def test_a_group_index_in_block_order_is_dropped(tmp_path, bits, target):
    node, operands = nbits(32, bits, z=ints(bits))
    reference, feed = build(tmp_path, f"{node}(x, w, s, z)", operands, 17)
    model = onnx.load(reference)
    model.graph.node[0].input.append("g")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(32, dtype=np.int32) // 16, "g"))
    onnx.save(model, tmp_path / "indexed.onnx")
    result = optimize(tmp_path / "indexed.onnx", "--target", target)
    assert [len(node.input) for node in onnx.load(result).graph.node] == [4]
    assert_same_outputs(reference, result, [feed], runtimes=[NEWEST if target == "auto" else OLDEST])


def test_8_bits_with_a_group_index_are_spelled_out(tmp_path):
    weights = {"w": ints(4, 2, 16), "s": normal(4, 2) / 256, "g": ints(32, high=2, dtype=np.int32)}
    text = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> g (float[n,32] x) => (float[n,4] y) {
        y = com.microsoft.MatMulNBits<K=32, N=4, bits=8, block_size=16>(x, w, s, "", g) }"""
    x, matrix = normal(2, 32), (weights["w"].reshape(4, 32) - np.float32(128)) * weights["s"][:, weights["g"]]
    assert_close(NEWEST.run(optimize(save_model(tmp_path, text, weights)), {"x": x}), {"y": x @ matrix.T})


def erf_gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def group_norm_and_swish(x, s, b):
    groups = x.reshape(B, -1, 2, 2)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)).reshape(x.shape) * s + b
    return y / (1 + np.exp(-y))


def channels_last_conv(x, w, b):
    return np.einsum("nhwcij,mijc->nhwm", np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2)), w) + b


PIXELS = normal(B, 3, 5, 4)

# These are CUDA's operators, so numpy gives the values.
FORMULAS = {
    "GemmFastGelu": (lambda x, w, b: tanh_gelu(x @ w + b), {"x": X, "w": normal(H * D, 4), "b": normal(4)}),
    "BiasAdd": (lambda x, b, k: x + b + k, {"x": X, "b": VECTOR, "k": KV["k"]}),
    "BiasSplitGelu": (lambda x, b: (x + b)[..., :D] * erf_gelu((x + b)[..., D:]), {"x": X, "b": VECTOR}),
    "GroupNorm<groups=2, activation=1, epsilon=0.1>": (
        group_norm_and_swish,
        {"x": PIXELS, "s": normal(4), "b": normal(4, seed=1)},
    ),
    "NhwcConv": (channels_last_conv, {"x": PIXELS, "w": normal(6, 2, 3, 4), "b": normal(6)}),
}


@pytest.mark.parametrize("op", FORMULAS)
def test_operator_without_a_cpu_kernel_follows_its_formula(tmp_path, op):
    formula, operands = FORMULAS[op]
    x, expected = operands["x"], formula(**operands).astype(np.float32)
    text = f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float{list(x.shape)} x) => (float{list(expected.shape)} y) {{
          y = com.microsoft.{op}({", ".join(operands)}) }}"""
    source = save_model(tmp_path, text, {name: value for name, value in operands.items() if name != "x"})
    result = optimize(source, "--target", "onnx")
    onnx.checker.check_model(result, full_check=True)
    assert_close(OLDEST.run(result, {"x": x}), {"y": expected})


def test_attention_gets_the_bias_without_which_it_crashes(tmp_path):
    operands = {"x": X, **PROJECTION, "b": 0 * PROJECTION["b"]}
    reference, feed = build(tmp_path, "y = Attention<num_heads=2>(x, w, b)", operands, 17)
    model = onnx.load(reference)
    del model.graph.node[0].input[2]
    onnx.save(model, tmp_path / "unbiased.onnx")
    assert_close(OLDEST.run(optimize(tmp_path / "unbiased.onnx"), feed), NEWEST.run(reference, feed))
