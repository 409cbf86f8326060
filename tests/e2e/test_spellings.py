"""Attention, rotary embedding and norms as people write them by hand, and their near misses."""

import numpy as np
import pytest
from attention_blocks import Block

from harness import (
    NEWEST,
    RUNTIMES,
    assert_same_outputs,
    count_operators,
    normal,
    optimize,
    ortopt,
    random_feed,
    save_model,
)

CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "hard": np.float32([1, 0, 1]),
    "soft": np.float32([1, 0, 0.9999]),
    "four": np.float32(4),
    "gain": normal(8),
    "eps": np.float32(0.01),
    "low": np.float32(-1e4),
    "lowest": np.finfo(np.float32).min,
    "big": np.float32(3000),
    "first": np.int64(0),
    "second": np.int64(1),
    "third": np.int64(2),
    "last": np.array([-1]),
    "n2": np.array([2]),
    "by_head": normal(4, 1, 1),
    "by_key": normal(3),
    "w": normal(8, 24),
    "square": normal(8, 8),
    "half_square": normal(8, 8, dtype=np.float16),
    "cos": normal(3, 1, 4),
    "sin": normal(3, 1, 4, seed=1),
    "copies": np.array([1, 1, 2, 1, 1]),
    "four_heads": np.array([0, 4, 3, 8]),
    "thirds": np.array([0, 0, 3, 2, 4]),
    "pairs": np.array([0, 0, 4, 4, 2]),
    "merged": np.array([0, 0, 8]),
}


def check(folder, signature, body, wanted, opset=17, runtimes=RUNTIMES, **sizes):
    """Compares the outputs, and the counts of the operators in `wanted`."""
    text = f'<ir_version: 8, opset_import: ["" : {opset}]> g {signature} {{ {body} }}'
    source = save_model(folder, text, {name: np.asarray(value) for name, value in CONSTANTS.items()})
    result = optimize(source)
    assert {name: count_operators(result)[name] for name in wanted} == wanted
    feed = random_feed(source, **sizes)
    if "hidden" in feed:
        feed["hidden"][..., 0] = False
    tolerance = 1e-2 if "float16" in signature else 1e-4
    assert_same_outputs(source, result, [feed, feed], runtimes, rtol=tolerance, atol=tolerance)


HEADS = """(float[B,4,S,8] q, float[B,4,3,8] k, float[B,4,3,8] v, bool[B,1,S,3] hidden) => (float[?,?,?,?] y)"""
SCORES = "kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt)"
OUTPUT = "p = Softmax(m) y = MatMul(p, v)"
BY_TOKEN = " ".join(f"{name}t = Transpose<perm = [0, 2, 1, 3]>({name})" for name in "qkv")
EXPONENTIALS = "d = Sub(s, top) e = Exp(d) total = ReduceSum(e, last) p = Div(e, total) y = MatMul(p, v)"
BLENDED = "g = Mul(s, keeps) rest = Sub(one, keeps) fill = Mul(rest, low) m = Add(fill, g)"
FUSED = {
    "blended with a computed mask": f"{SCORES} n = Not(hidden) keeps = Cast<to = 1>(n) {BLENDED} {OUTPUT}",
    "blended with a constant": f"{SCORES} keeps = Identity(hard) {BLENDED} {OUTPUT}",
    "einsum": f"""{BY_TOKEN} s = Einsum<equation = "nqhd,nkhd->nhqk">(qt, kt) p = Softmax(s)
        y = Einsum<equation = "nlhd,nhql->nqhd">(vt, p)""",
    "values first": f"""{SCORES} p = Softmax(s) pt = Transpose<perm = [0, 1, 3, 2]>(p)
        vt = Transpose<perm = [0, 1, 3, 2]>(v) y = MatMul(vt, pt)""",
    "a temperature for each head": f"{SCORES} m = Div(s, by_head) {OUTPUT}",
    "masked twice": f"{SCORES} m = Where(hidden, low, s) g = Softmax(m) p = Where(hidden, zero, g) y = MatMul(p, v)",
    "clipped": f"{SCORES} f = Where(hidden, lowest, s) m = Clip(f, lowest) {OUTPUT}",
    "softmax in parts": f"{SCORES} top = ReduceMax<axes = [-1]>(s) {EXPONENTIALS}",
    "masked scores above the fill": f"""a = Abs(q) b = Abs(k) kt = Transpose<perm = [0, 1, 3, 2]>(b) s = MatMul(a, kt)
        l = Mul(s, big) m = Where(hidden, low, l) {OUTPUT}""",
}
KEPT = {
    "blended with a soft mask": f"{SCORES} keeps = Identity(soft) {BLENDED} {OUTPUT}",
    "blended with a mask that does not cancel": f"""{SCORES} n = Not(hidden) keeps = Cast<to = 1>(n)
        {BLENDED.replace("Sub(one,", "Sub(zero,")} {OUTPUT}""",
    "a factor for each key": f"{SCORES} m = Mul(s, by_key) {OUTPUT}",
    "divided by the scores": f"{SCORES} m = Div(by_head, s) {OUTPUT}",
    "other keys zeroed": f"""{SCORES} m = Where(hidden, low, s) g = Softmax(m) p = Where(hidden, g, zero)
        y = MatMul(p, v)""",
    "clipped above": f"{SCORES} m = Clip(s, lowest, eps) {OUTPUT}",
    "the maximum of another axis": f"{SCORES} top = ReduceMax<axes = [2]>(s) {EXPONENTIALS}",
    "rounded probabilities": f"{SCORES} g = Softmax(s) h = Cast<to = 16>(g) p = Cast<to = 1>(h) y = MatMul(p, v)",
    "rounded scores": f"{SCORES} h = Cast<to = 16>(s) m = Cast<to = 1>(h) {OUTPUT}",
}


@pytest.mark.parametrize("name", [*FUSED, *KEPT])
def test_attention(tmp_path, name):
    runtimes = [NEWEST] if name.startswith("rounded") else RUNTIMES  # The oldest drops such casts itself.
    check(tmp_path, HEADS, (FUSED | KEPT)[name], {"MultiHeadAttention": name in FUSED}, runtimes=runtimes, S=5)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(("order", "packed"), [("first second third", 1), ("second first third", 0)])
def test_projections_that_are_cut_after_a_transpose(tmp_path, order, packed, opset):
    cuts = " ".join(f"{name} = Gather(all, {index})" for name, index in zip("qkv", order.split(), strict=True))
    body = f"""a = MatMul(x, w) b = Reshape(a, thirds) all = Transpose<perm = [2, 0, 3, 1, 4]>(b) {cuts} {SCORES}
        p = Softmax(s) o = MatMul(p, v) t = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(t, merged)"""
    check(tmp_path, "(float[B,S,8] x) => (float[B,S,8] y)", body, {"Attention": packed, "Softmax": 0}, opset, S=5)


@pytest.mark.parametrize("batch", [0, 2])
def test_keys_are_not_repeated_where_the_probabilities_are_an_output(tmp_path, batch):
    body = """a = Unsqueeze(few, n2) b = Expand(a, copies) k = Reshape(b, four_heads)
        c = Unsqueeze(values, n2) d = Expand(c, copies) v = Reshape(d, four_heads)"""
    signature = "(float[B,4,S,8] q, float[B,2,3,8] few, float[B,2,3,8] values) => (float[B,4,S,8] y, float[B,4,S,3] p)"
    check(tmp_path, signature, f"{body} {SCORES} p = Softmax(s) y = MatMul(p, v)", {"Expand": 0}, B=batch, S=5)


ROTATED = "ac = Mul(a, c) bs = Mul(b, s) bc = Mul(b, c) as = Mul(a, s) e = Sub(ac, bs) o = Add(as, bc)"
PAIRS = {
    "stacked": f"""a = Gather<axis = 4>(p, first) b = Gather<axis = 4>(p, second) c = Identity(cos) s = Identity(sin)
        {ROTATED} e5 = Unsqueeze(e, last) o5 = Unsqueeze(o, last) y = Concat<axis = 4>(e5, o5)""",
    "complex": f"""a, b = Split<axis = 4>(p) c = Unsqueeze(cos, last) s = Unsqueeze(sin, last) {ROTATED}
        y = Concat<axis = 4>(e, o)""",
}
PAIRS["swapped"] = PAIRS["complex"].replace("a, b =", "b, a =")


@pytest.mark.parametrize("name", PAIRS)
def test_rotary_on_pairs_with_an_axis_of_their_own(tmp_path, name):
    signature = "(float[B,3,32] x) => (float[B,3,4,4,2] y)"
    check(tmp_path, signature, f"p = Reshape(x, pairs) {PAIRS[name]}", {"RotaryEmbedding": name != "swapped"})


@pytest.mark.parametrize(("axis", "fused"), [(2, 1), (1, 0)])
def test_layer_norm_whose_variance_has_a_mean_of_its_own(tmp_path, axis, fused):
    body = f"""m = ReduceMean<axes = [{axis}]>(x) d = Sub(x, m) n = ReduceMean<axes = [-1]>(x) c = Sub(x, n)
        q = Mul(c, c) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e) y = Div(d, r)"""
    check(tmp_path, "(float[B,S,8] x) => (float[B,S,8] y)", body, {"LayerNormalization": fused})


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("tokens", [0, 3])
def test_half_layer_norm_is_widened_for_releases_without_a_kernel(tmp_path, tokens, opset):
    body = """f = Cast<to = 1>(x) m = ReduceMean<axes = [2]>(f) c = Sub(f, m) q = Mul(c, c)
        v = ReduceMean<axes = [2]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(c, r) y = Cast<to = 10>(n)"""
    check(
        tmp_path,
        "(float16[B,S,8] x) => (float16[B,S,8] y)",
        body,
        {"LayerNormalization": 1, "Cast": 2},
        opset,
        S=tokens,
    )


def test_the_inverse_of_a_root_is_not_divided_by(tmp_path):
    body = """q = Pow(x, four) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e) i = Reciprocal(r)
        n = Mul(x, i) y = Mul(n, gain)"""
    check(tmp_path, "(float[B,S,8] x) => (float[B,S,8] y)", body, {"Div": 0})


def test_transposes_cancel_across_a_linear_layer(tmp_path):
    body = "t = Transpose<perm = [1, 0, 2]>(x) m = MatMul(t, square) y = Transpose<perm = [1, 0, 2]>(m)"
    check(tmp_path, "(float[B,S,8] x) => (float[B,S,8] y)", body, {"Transpose": 0}, S=5)


def test_a_half_product_is_not_left_the_one_reader_of_a_transpose(tmp_path):
    body = "t = Transpose<perm = [1, 0, 2]>(x) size = Shape(t) m = MatMul(t, half_square) y = Reshape(m, size)"
    check(tmp_path, "(float16[2,5,8] x) => (float16[5,2,8] y)", body, {"Shape": 0})


def test_the_square_of_a_shared_transpose_loads(tmp_path):
    body = """t = Transpose<perm = [1, 0, 2]>(x) y = Einsum<equation = "bik,bjk->bij">(t, t) z = Relu(t)"""
    check(tmp_path, "(float[4,B,4] x) => (float[B,4,4] y, float[B,4,4] z)", body, {"FusedMatMul": 0})


def test_llm_preset_says_which_caches_cannot_share_a_buffer(tmp_path):
    source = Block(mask="alibi").save(tmp_path)
    summary = ortopt(source, "-o", tmp_path / "llm.onnx", "--pipeline", "llm").stdout
    assert "0 of 1 attention blocks append to their cache in place" in summary
    assert "the mask is not proved causal" in summary
