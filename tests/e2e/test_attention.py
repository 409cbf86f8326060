"""Fused attention gives the source's values, on the oldest and the newest runtime."""

import numpy as np
import onnxruntime
import pytest
from attention_blocks import MASKS, ROTATIONS, SCALES, SIZE, Block

from harness import NEWEST, assert_same_outputs, count_operators, normal, optimize, save_model

FUSED = ("MultiHeadAttention", "Attention")
BLOCKS = [
    *(Block(mask=mask) for mask in MASKS),
    *(Block(mask=mask, cache=False) for mask in ("none", "padding", "added", "alibi")),
    *(Block(scale=scale) for scale in SCALES),
    *(Block(rotation=rotation) for rotation in ROTATIONS if rotation != "none"),
    *(Block(key_heads=2, mask=mask, scale="both") for mask in ("none", "guarded", "padding", "alibi")),
    Block(key_heads=1, rotation="halves", scale="capped"),
    Block(merge="0, 2, 3, 1"),
]


def feeds(block):
    """A prompt, a decoding step, and batches with several new tokens after a cache and padding on either side."""
    cases = [block.feed(1, 5), block.feed(1, 1, past=4), block.feed(3, 4, past=3, padding=slice(-2, None))]
    return [*cases, block.feed(2, 3, past=4, padding=slice(2))] if block.cache else cases


def check_structure(block, result):
    operators = count_operators(result)
    as_products = block.key_heads != 4 or block.scale == "capped"
    assert (operators["Softmax"], operators["IsNaN"]) == (as_products, 0)
    assert sum(operators[name] for name in FUSED) == (not as_products)
    assert operators["RotaryEmbedding"] == (0 if block.rotation == "none" else 2)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_default_target(tmp_path, block):
    source = block.save(tmp_path)
    result = optimize(source)
    check_structure(block, result)
    assert_same_outputs(source, result, feeds(block))
    assert count_operators(optimize(result)) == count_operators(result)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(("opset", "target"), [(17, "ort"), (23, "onnx")])
def test_newest_forms(tmp_path, block, opset, target):
    block = Block(**vars(block) | {"opset": opset})
    source = block.save(tmp_path)
    result = optimize(source, "--target", target)
    check_structure(block, result)
    assert_same_outputs(source, result, feeds(block), [NEWEST])


@pytest.mark.parametrize("key_heads", [4, 2])
def test_a_query_that_sees_no_key_stays_finite(tmp_path, runtime, key_heads):
    block = Block(key_heads=key_heads, mask="guarded")
    result = optimize(block.save(tmp_path))
    assert np.isfinite(runtime.run(result, block.feed(2, 4, padding=slice(2)))["logits"]).all()


def test_cross_attention_with_padded_keys(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[B,2,S,8] q, float[B,2,T,8] k, bool[B,T] real) => (float[B,2,S,8] y)
      <int64[2] axes = {1, 2}, float low = {-1e38}> {
      kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt) seen = Unsqueeze(real, axes)
      m = Where(seen, s, low) p = Softmax(m) y = MatMul(p, k)
    }"""
    source = save_model(tmp_path, text)
    result = optimize(source)
    assert count_operators(result)["MultiHeadAttention"] == 1
    real = np.arange(5) < np.array([[5], [2], [4]])
    assert_same_outputs(source, result, [{"q": normal(3, 2, 2, 8), "k": normal(3, 2, 5, 8), "real": real}])


def generate_in_place(model, block, prompt, steps):
    """Feeds the prompt and then single tokens, with past and present bound to one buffer. Gives each step's logits."""
    session = onnxruntime.InferenceSession(model)
    shape = (1, block.key_heads, 16, SIZE)
    buffers = {name: onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32)) for name in "kv"}
    total = 0
    for tokens in (prompt, *steps):
        total += tokens.shape[1]
        binding = session.io_binding()
        binding.bind_cpu_input("x", np.ascontiguousarray(tokens))
        binding.bind_cpu_input("mask", np.ones((1, total), np.int64))
        binding.bind_output("logits")
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(f"past_{name}", buffer)
            binding.bind_ortvalue_output(f"all_{name}", buffer)
        session.run_with_iobinding(binding)
        yield binding.get_outputs()[0].numpy()


@pytest.mark.parametrize(
    "block",
    [Block(), Block(key_heads=2, rotation="halves", mask="guarded"), Block(key_heads=1, mask="window", scale="capped")],
    ids=str,
)
def test_llm_preset_appends_to_one_buffer(tmp_path, block):
    check_generation(block.save(tmp_path), block)


def check_generation(source, block):
    result = optimize(source, "--pipeline", "llm")
    assert count_operators(result)["GroupQueryAttention"] == 1
    feed = block.feed(1, 7)
    x = feed["x"]
    logits = np.concatenate(list(generate_in_place(result, block, x[:, :4], np.split(x[:, 4:], 3, axis=1))), axis=1)
    np.testing.assert_allclose(logits, NEWEST.run(source, feed)["logits"][:, 3:], rtol=1e-4, atol=1e-5)


def test_llm_preset_keeps_a_mask_that_is_almost_causal(tmp_path):
    result = optimize(Block(mask="almost causal").save(tmp_path), "--pipeline", "llm")
    assert count_operators(result)["GroupQueryAttention"] == 0


def standard_block(folder, attention):
    """Has the interface of Block(key_heads=2). `attention` computes `merged`, `all_k` and `all_v`."""
    text = f"""<ir_version: 11, opset_import: ["" : 23]>
    g (float[B,S,32] x, int64[B,T] mask, float[B,2,P,8] past_k, float[B,2,P,8] past_v)
      => (float[B,S,6] logits, float[B,2,L,8] all_k, float[B,2,L,8] all_v)
      <int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}, int64[1] n1 = {{1}}, int64[2] axes12 = {{1, 2}},
       int64[4] split = {{0, 0, -1, 8}}, int64[3] merge = {{0, 0, 32}}, float zero = {{0}}, float low = {{-1e38}}> {{
      shape = Shape(x) added = Gather(shape, i1) past_shape = Shape(past_k) past = Gather(past_shape, i2)
      total = Add(past, added) keys = Range(i0, total, i1) places = Range(past, total, i1)
      queries = Unsqueeze(places, n1) flags = Cast<to = 9>(mask) real = Unsqueeze(flags, axes12)
      early = LessOrEqual(keys, queries) seen = And(early, real) bias = Where(seen, zero, low)
      grid = Shape(seen) padding = Expand(real, grid)
      q = MatMul(x, wq) q4 = Reshape(q, split) qh = Transpose<perm = [0, 2, 1, 3]>(q4)
      k = MatMul(x, wk) k4 = Reshape(k, split) kh = Transpose<perm = [0, 2, 1, 3]>(k4)
      v = MatMul(x, wv) v4 = Reshape(v, split) vh = Transpose<perm = [0, 2, 1, 3]>(v4)
      {attention} logits = MatMul(merged, head)
    }}"""
    widths = {"wq": 32, "wk": 16, "wv": 16, "head": 6}
    return save_model(folder, text, {name: normal(32, n, seed=ord(name[1])) / 5 for name, n in widths.items()})


APPEND = "all_k = Concat<axis = 2>(past_k, kh) all_v = Concat<axis = 2>(past_v, vh)"
MERGE = "ot = Transpose<perm = [0, 2, 1, 3]>(o) merged = Reshape(ot, merge)"


@pytest.mark.parametrize(
    "attention",
    [
        f"{APPEND} o = Attention<scale = 0.3>(qh, all_k, all_v, seen) {MERGE}",
        f"o, all_k, all_v = Attention<is_causal = 1>(qh, kh, vh, padding, past_k, past_v) {MERGE}",
        "merged, all_k, all_v = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, bias, past_k, past_v)",
    ],
    ids=["appended before", "causal attribute", "merged heads"],
)
def test_llm_preset_converts_the_standard_operator(tmp_path, attention):
    check_generation(standard_block(tmp_path, attention), Block(key_heads=2))


@pytest.mark.parametrize(
    "attention",
    [
        f"{APPEND} o = Attention(qh, all_k, all_v, padding) {MERGE}",
        f"{APPEND} o = Attention<is_causal = 1>(qh, all_k, all_v, padding) {MERGE}",
        f"{APPEND} o = Attention<softcap = 2.0>(qh, all_k, all_v, seen) {MERGE}",
        f"{APPEND} n = Neg(all_v) a = Attention(qh, all_k, all_v, seen) m = ReduceMax(n) o = Add(a, m) {MERGE}",
        f"o, all_k, all_v = Attention(qh, kh, vh, early, past_k, past_v) {MERGE}",
    ],
    ids=["not causal", "causal from the first key", "capped", "cache read first", "no attention mask"],
)
def test_llm_preset_keeps_a_standard_operator_that_differs(tmp_path, attention):
    operators = count_operators(optimize(standard_block(tmp_path, attention), "--pipeline", "llm"))
    assert (operators["Attention"], operators["GroupQueryAttention"]) == (1, 0)
