"""Results load and are right on the release that they were made for."""

import re

import numpy as np
import onnx
import pytest

from harness import (
    NEWEST,
    OLDEST,
    RunError,
    assert_close,
    assert_same_outputs,
    count_operators,
    normal,
    optimize,
    ortopt,
    random_feed,
    save_model,
)

HIDDEN, HEAD, VOCABULARY, BLOCK = 48, 16, 64, 16
SHAPES = {
    "q": (48, 48),
    "k": (48, 16),
    "v": (48, 16),
    "o": (48, 48),
    "gate": (48, 96),
    "up": (48, 96),
    "down": (96, 48),
}

# One layer of Llama, with three query heads and one key head. `Linear<name>` stands for a MatMulNBits.
LAYER = """
    e = Gather(embedding, ids)
    n = SimplifiedLayerNormalization(e, norm)
    q0 = Linear<q>(n)  q1 = Reshape(q0, heads)  q2 = Transpose<perm = [0,2,1,3]>(q1)
    k0 = Linear<k>(n)  k1 = com.microsoft.RotaryEmbedding(k0, positions, cos, sin)  k2 = Unsqueeze(k1, one)
    v0 = Linear<v>(n)  v2 = Unsqueeze(v0, one)
    q3 = com.microsoft.RotaryEmbedding(q2, positions, cos, sin)
    CACHE
    kt = Transpose<perm = [0,1,3,2]>(keys)  s0 = MatMul(q3, kt)  s1 = Mul(s0, quarter)
    MASK
    p = Softmax(scores)  a0 = MatMul(p, values)  a1 = Transpose<perm = [0,2,1,3]>(a0)  a2 = Reshape(a1, joined)
    a3 = Linear<o>(a2)  h = Add(e, a3)
    m = SimplifiedLayerNormalization(h, norm)
    g0 = Linear<gate>(m)  g1 = Sigmoid(g0)  g2 = Mul(g0, g1)  u = Linear<up>(m)  g3 = Mul(g2, u)
    d = Linear<down>(g3)  r = Add(h, d)
    out = Linear<head>(r)
"""
FIRST = {
    "CACHE": "keys = Identity(k2)  values = Identity(v2)",
    "MASK": "sizes = Shape<start = 2>(s1)  low = Expand(lowest, sizes)  up = Trilu(low, unit)  scores = Add(s1, up)",
}
CACHED = {
    "CACHE": "keys = Concat<axis = 2>(past_key, k2)  values = Concat<axis = 2>(past_value, v2)",
    "MASK": "scores = Identity(s1)",
}


def merged_llama(folder, scale_dtype, name):
    shapes = SHAPES | {"head": (HIDDEN, VOCABULARY)}
    rng = np.random.default_rng(0)
    angles = np.outer(np.arange(32), 100.0 ** -np.linspace(0, 1, HEAD // 2)).astype(np.float32)
    weights = {
        "embedding": normal(VOCABULARY, HIDDEN),
        "norm": normal(HIDDEN),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }
    for key, (k, n) in shapes.items():
        weights[f"{key}_codes"] = rng.integers(0, 256, (n, k // BLOCK, BLOCK // 2), np.uint8)
        weights[f"{key}_scales"] = rng.uniform(0.02, 0.05, n * k // BLOCK).astype(np.float16).astype(scale_dtype)
        weights[f"{key}_zeros"] = rng.choice([0x77, 0x78, 0x87, 0x88], n * (-(-k // BLOCK // 2))).astype(np.uint8)

    def linear(match):
        key, (k, n) = match[1], shapes[match[1]]
        attributes = f"K = {k}, N = {n}, bits = 4, block_size = {BLOCK}, accuracy_level = 1"
        return f"com.microsoft.MatMulNBits<{attributes}>({match[2]}, {key}_codes, {key}_scales, {key}_zeros)"

    def branch(parts):
        body = re.sub("CACHE|MASK", lambda match: parts[match[0]], re.sub(r"Linear<(\w+)>\((\w+)\)", linear, LAYER))
        return f"b () => (float[b,s,64] out, float[b,1,t,16] keys, float[b,1,t,16] values) {{ {body} }}"

    text = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        llama (int64[b,s] ids, int64[b,s] positions, float[b,1,p,16] past_key, float[b,1,p,16] past_value,
               bool[1] use_cache_branch) => (float[b,s,64] logits, float[b,1,t,16] key, float[b,1,t,16] value)
        <int64[4] heads = {{0, 0, 3, 16}}, int64[3] joined = {{0, 0, 48}}, int64[1] one = {{1}}, int64 unit = {{1}},
         float quarter = {{0.25}}, float lowest = {{-1e30}}> {{
          logits, key, value = If(use_cache_branch)
            <then_branch = {branch(CACHED)}, else_branch = {branch(FIRST)}> }}"""
    return save_model(folder, text, weights, name)


def generate(runtime, model):
    ids, tokens = np.array([[1, 2, 3], [9, 8, 7]]), []
    key = value = np.zeros((2, 1, 0, HEAD), np.float32)
    for step in range(10):
        positions = np.tile(np.arange(ids.shape[1]) + key.shape[2], (2, 1))
        feed = {"ids": ids, "positions": positions, "past_key": key, "past_value": value}
        logits, key, value = runtime.run(model, feed | {"use_cache_branch": np.array([step > 0])}, True).values()
        ids = logits[:, -1:].argmax(-1)
        tokens.append(ids[:, 0].tolist())
    return tokens


def test_a_mismatched_4_bit_llama_generates_on_the_oldest_release(tmp_path):
    source = merged_llama(tmp_path, np.float16, "model.onnx")
    with pytest.raises(RunError, match="Unsupported model IR version: 10"):
        generate(OLDEST, source)
    with pytest.raises(RunError, match="bound to different types"):
        generate(NEWEST, source)
    expected = generate(NEWEST, merged_llama(tmp_path, np.float32, "reference.onnx"))
    assert len({tuple(step) for step in expected}) > 3

    result = optimize(source, "--target", "ort-1.16")
    assert generate(OLDEST, result) == generate(NEWEST, result) == expected
    assert sum(count for op, count in count_operators(result).items() if op.endswith("MatMulNBits")) == 16
    assert result.stat().st_size < 1.5 * source.stat().st_size

    portable = optimize(source, "--target", "onnx")
    onnx.checker.check_model(portable, full_check=True)
    assert generate(NEWEST, portable) == expected


def test_widening_keeps_activations_that_float16_cannot_hold(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> g (float[n,32] x) => (float[n,4] y) {
        y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, codes, scales) }"""
    codes, scales = np.arange(64, dtype=np.uint8).reshape(4, 1, 16), np.float16([0.5, 0.25, 1, 2])
    reference = save_model(tmp_path, text, {"codes": codes, "scales": scales.astype(np.float32)}, "reference.onnx")
    result = optimize(save_model(tmp_path, text, {"codes": codes, "scales": scales}))
    assert_same_outputs(reference, result, [{"x": normal(2, 32) * 1e6}], atol=100)


NBITS = "com.microsoft.MatMulNBits<K = 16, N = 16, bits = 4, block_size = 16>"
FUNCTION = '<domain: "local", opset_import: ["": 17, "com.microsoft": 1]> F (a, b, c) => (o)'
LOOP_BODY = "body = b (int64 i, bool c, float16[n,16] a) => (bool d, float16[n,16] o)"

# Each gives the product of x and the weights, as float16.
MISMATCHES = {
    "in a function": f"y = local.F(x, w, half) }} {FUNCTION} {{ o = {NBITS}(a, b, c)",
    "in the first of two calls": f"""y = local.F(x, w, half)  unused = local.F(x, w, full) }}
        {FUNCTION} {{ o = {NBITS}(a, b, c)""",
    "before a call": f"p = {NBITS}(x, w, half)  y = local.F(p, zero, zero) }} {FUNCTION} {{ o = Sum(a, b, c)",
    "beside a branch that is declared wrongly": f"""q = If(flag) <
        then_branch = t () => (float16[n,16] p) {{ p = {NBITS}(x, w, half) }},
        else_branch = e () => (float16[n,16] p) {{ p = {NBITS}(x, w, full) }}>  y = Add(q, zero)""",
    "in what a loop carries": f"""h = Cast<to = 10>(x)  y = Loop(once, "", h) <{LOOP_BODY} {{
        d = Identity(c)  o = {NBITS}(x, w, full) }}>""",
}


@pytest.mark.parametrize("place", MISMATCHES)
def test_a_mismatch_is_mended_wherever_it_is(tmp_path, place):
    head = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "local": 1]>
        g (float[n,16] x, bool flag) => (float16[n,16] y) <float16 zero = {0}, int64 once = {1}>"""
    scales = normal(16, dtype=np.float16) / 16
    codes = np.arange(128, dtype=np.uint8).reshape(16, 1, 8)
    weights = {"w": codes, "half": scales, "full": scales.astype(np.float32)}
    reference = save_model(tmp_path, f"{head} {{ p = {NBITS}(x, w, full)  y = Cast<to = 10>(p) }}", weights, "r.onnx")
    result = optimize(save_model(tmp_path, f"{head} {{ {MISMATCHES[place]} }}", weights))
    feeds = [{"x": normal(2, 16), "flag": np.array(flag)} for flag in (False, True)]
    assert_same_outputs(reference, result, feeds, rtol=2e-3, atol=1e-3)


def convert(source, opset):
    result = optimize(
        source, passes=[{"pass": "convert-opset", "opset": opset}, {"pass": "downgrade-ir", "ir_version": 9}]
    )
    onnx.checker.check_model(result, full_check=True)
    assert onnx.load(result).opset_import[0].version == opset
    return result


def test_newer_operators_go_down_to_opset_11_and_up_again(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 24]>
        g (float[n,4,m] x) => (float[n,4,m] a, float[n,?,?] b, float[n,4,m] c, float[n,4,m] d, int64[n,m] e,
                               bool[n,4,1] f, float[?,?,?] g, float[n,4,m] h, float[n,4,m] i, int64[2] j)
        <float[4] four = {1, 2, 3, 4}, int64[1] last = {-1}, int64[2] pads = {1, 2},
         float one = {1}, int64 zero = {0}> {
          gelu = Gelu<approximate = "tanh">(x)  mish = Mish(gelu)  swish = Swish(mish)  hard = HardSwish(swish)
          a = Softmax<axis = 1>(hard)
          p, q, r = Split<axis = 2, num_outputs = 3>(x)  b = Pad(r, pads, one, last)
          c = GroupNormalization<num_groups = 2>(x, four, four)
          width = Shape<start = -1>(x)  scale = Expand(one, width)
          norm = RMSNormalization(x, scale)  d = LayerNormalization(norm, scale, scale)
          signs = Sign(x)  index = ArgMax<axis = 1, keepdims = 0, select_last_index = 1>(signs)  e = Max(index, zero)
          big = GreaterOrEqual(x, one)  f = ReduceMax(big, last)
          t = Transpose(x)  flipped = Shape(t)  g = Reshape<allowzero = 1>(x, flipped)
          h = Trilu<upper = 0>(x)
          i = ReduceL1<noop_with_empty_axes = 1>(x)
          j = Shape<end = 2>(x)
        }"""
    source = save_model(tmp_path, text)
    feeds = [random_feed(source, n=2, m=5), random_feed(source, n=1, m=6)]
    low = convert(source, 11)
    assert_same_outputs(source, low, feeds)
    assert_same_outputs(source, convert(low, 21), feeds, runtimes=[NEWEST])


def test_allowzero_goes_down_for_empty_tensors_too(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 8, opset_import: ["": 14]>
        g (float[n,m] x, int64[3] shape) => (float[?,?,?] y) { y = Reshape<allowzero = 1>(x, shape) }""",
    )
    pairs = [((2, 3), [3, 1, 2]), ((2, 3), [1, -1, 2]), ((0, 3), [2, 0, 5]), ((3, 0), [0, 4, 0])]
    feeds = [{"x": normal(*shape), "shape": np.array(target)} for shape, target in pairs]
    assert_same_outputs(source, convert(source, 13), feeds)


@pytest.mark.parametrize("op", ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"])
@pytest.mark.parametrize(
    "window",
    ["kernel_shape = [3, 2], strides = [3, 2], pads = [1, 1, 1, 1]", "kernel_shape = [1, 3], strides = [2, 2]"],
)
def test_ceil_mode_keeps_its_newer_meaning_on_the_oldest_release(tmp_path, op, window):
    text = f"""<ir_version: 10, opset_import: ["": 22]>
        g (float[1,2,h,w] x) => (float[1,2,?,?] y) {{ y = {op} ceil_mode = 1, {window}>(x) }}"""
    source = save_model(tmp_path, text)
    feeds = [random_feed(source, h=size, w=size) for size in range(3, 9)]
    assert_same_outputs(source, optimize(source, "--target", "ort-1.16"), feeds)


def test_a_sequence_is_copied_to_an_output_where_identity_takes_none(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 14]>
        g (float[n] x) => (seq(float[n]) a, seq(float[n]) b) {
          a = SequenceConstruct(x, x)  b = SequenceConstruct(x, x) }"""
    source = save_model(tmp_path, text)
    result = optimize(source, passes=[{"pass": "convert-opset", "opset": 11}, "simplify"])
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(source, result)


@pytest.mark.parametrize("opset", [11, 19])
def test_default_axes_of_mean_variance_normalization_survive(tmp_path, opset):
    text = """<ir_version: 8, opset_import: ["": 13]>
        g (float[n,3,2,2] x) => (float[n,3,2,2] y) { y = MeanVarianceNormalization(x) }"""
    source = save_model(tmp_path, text)
    assert_same_outputs(source, convert(source, opset))


def test_standard_attention_and_rotary_embedding_go_down(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 11, opset_import: ["": 23]>
        g (float[b,4,s,8] q, float[b,2,s,8] k, float[b,s,4] angle) => (float[b,4,s,8] y) {
          r = RotaryEmbedding(q, angle, angle)  y = Attention<is_causal = 1>(r, k, k) }""",
    )
    assert_same_outputs(source, optimize(source, "--target", "ort-1.16"), [random_feed(source, b=2, s=3)])


def test_a_row_that_standard_attention_hides_entirely_stays_zero(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 11, opset_import: ["": 24]>
        g (float[b,s,16] q, float[b,s,8] k, bool[b,1,s,s] mask) => (float[b,s,16] y) {
          y = Attention<q_num_heads = 2, kv_num_heads = 1, is_causal = 1>(q, k, k, mask) }""",
    )
    feed = random_feed(source, b=2, s=3)
    feed["mask"][0, 0, 1] = False
    assert_same_outputs(source, optimize(source, "--target", "ort-1.16"), [feed])


def test_float16_softmax_at_opset_18_is_made_to_load_on_the_oldest_release(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 8, opset_import: ["": 18]>
        g (float16[n,4] x, float16[4] s) => (float16[n,4] y) { p = Softmax(x)  y = LayerNormalization(p, s) }""",
    )
    with pytest.raises(RunError):
        OLDEST.run(source, random_feed(source))
    assert_same_outputs(source, optimize(source, "--target", "ort-1.16"), rtol=1e-2, atol=1e-2)


def test_blocked_4_bit_weights_go_down(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 10, opset_import: ["": 21]> g (float[n,6] x) => (float[n,2] y) {
        w = DequantizeLinear<axis = 0, block_size = 4>(codes, scales)  y = MatMul(x, w) }""",
        {"scales": normal(2, 2)},
    )
    model = onnx.load(source)
    model.graph.initializer.append(onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, [6, 2], range(-6, 6)))
    onnx.save(model, source)
    assert_same_outputs(source, optimize(source, "--target", "ort-1.16"))


def test_an_old_model_goes_up(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 4, opset_import: ["": 8]>
        g (float[n,2,4,4] x) => (float[n,2,?,?] y, float[n,2,?,2] top) {
          u = Upsample<scales = [1.0, 1.0, 1.5, 2.0]>(x)
          p = Pad<pads = [0,0,1,0,0,0,0,1], value = 0.5>(u)
          c = Clip<min = -1.0>(p)
          s = Slice<starts = [1], ends = [-1], axes = [3]>(c)
          d = Dropout<ratio = 0.1>(s)
          y = Softmax(d)
          top, where = TopK<k = 2>(s) }""",
    )
    assert_same_outputs(source, convert(source, 19))


@pytest.mark.parametrize(
    "node",
    [
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)",
        "Affine<alpha = 2.0, beta = 1.0>(x)",
        "Scale<scale = 3.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "ThresholdedRelu<alpha = 0.2>(x)",
        "Crop<border = [1, 2, 0, 1]>(x)",
        "Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)",
        "DynamicSlice(x, one, three, three)",
    ],
)
def test_an_experimental_operator_becomes_standard(tmp_path, node):
    text = f"""<ir_version: 4, opset_import: ["": 8]> g (float[n,2,5,6] x) => (float[n,2,?,?] y)
        <int64[1] one = {{1}}, int64[1] three = {{3}}> {{ e = {node}  y = Softmax(e) }}"""
    source = save_model(tmp_path, text)
    portable = optimize(source, "--target", "onnx")
    assert onnx.load(portable).opset_import[0].version == 11
    assert_same_outputs(source, portable)
    assert_same_outputs(source, convert(source, 17))


def test_what_a_target_cannot_express_is_refused_and_nothing_is_written(tmp_path):
    source = save_model(
        tmp_path,
        """<ir_version: 10, opset_import: ["": 21]>
        g (int4[4] x) => (float[4] y) { y = Cast<to = 1>(x) }""",
    )
    assert "int4" in ortopt(source, "-o", tmp_path / "out.onnx", "--target", "ort-1.16", status=1).stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("dtype", ["float16", "double", "int32", "uint8", "bool"])
def test_a_node_is_left_alone_exactly_where_the_oldest_release_has_its_kernel(tmp_path, dtype):
    nodes = {"Add": "x, x", "Relu": "x", "Max": "x, x", "Where": "c, x, x", "ReduceMax": "x", "Abs": "x", "Trilu": "x"}
    for op, inputs in nodes.items():
        allowed = onnx.defs.get_schema(op, 17).type_constraints[-1].allowed_type_strs
        if f"tensor({dtype})" not in allowed:
            continue
        source = save_model(
            tmp_path,
            f"""<ir_version: 8, opset_import: ["": 17]>
            g ({dtype}[2,2] x, bool[2,2] c) => ({dtype}[?,?] y) {{ y = {op}({inputs}) }}""",
        )
        result = optimize(source, "--target", "ort-1.16", passes=["fit-target"])
        got = OLDEST.run(result, random_feed(source))
        try:
            assert_close(got, OLDEST.run(source, random_feed(source)))
        except RunError:
            assert count_operators(result) != {op: 1}
        else:
            assert count_operators(result) == {op: 1}


@pytest.mark.parametrize(
    "body",
    ["p = MatMul(x, w) s = Mul(p, columns) y = Div(s, scale)", "s = Mul(scale, x) i = Identity(s) y = MatMul(i, w)"],
)
def test_a_scale_that_raises_the_rank_survives_the_runtimes_optimizer(tmp_path, body):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[N,4] x) => (float[1,N,6] y) {{ {body} }}'
    source = save_model(tmp_path, text, {"w": normal(4, 6), "columns": normal(6), "scale": normal(1, 1, 1)})
    assert_same_outputs(source, optimize(source))


def test_a_layer_norm_without_a_bias_loads_on_the_oldest_runtime(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18]> g (float[B,S,4] x) => (float[B,S,4] y) {
      n = LayerNormalization(x, w) a = Relu(n) y = Add(n, a)
    }"""
    source = save_model(tmp_path, text, {"w": normal(4)})
    result = optimize(source, "--target", "ort-1.16")
    # The crash is a read out of bounds, which may go unnoticed.
    assert len(onnx.load(result).graph.node[0].input) == 3
    assert_same_outputs(source, result)
