"""Times the forms that `fuse` chooses between, on the installed ONNX Runtime. docs/transformers.md has the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from tabulate import tabulate

Arrays = dict[str, Any]
SECONDS_PER_CHOICE = 1.0
LAYERS = 30  # Whose caches together are too large for the processor's.
WIDTH, HEADS, SIZE = 768, 12, 64
KEY_HEADS, GROUP = 3, 3
HEADS_FIRST = "Transpose<perm = [0, 2, 1, 3]>"


@dataclass(frozen=True)
class Choice:
    name: str
    inputs: Arrays
    weights: Arrays
    forms: dict[str, str]  # The nodes that compute the outputs.
    outputs: str = "y"
    opset: int = 23
    in_place: bool = False  # Whether past_k and past_v share their buffers with the outputs K and V.


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32) / 8


def self_attention(tokens: int) -> Choice:
    weights = {f"w{name}": normal(WIDTH, WIDTH) for name in "qkv"} | {f"b{name}": normal(WIDTH) for name in "qkv"}
    weights |= {"packed": normal(WIDTH, 3 * WIDTH), "biases": normal(3 * WIDTH)}
    weights |= {"split": np.array([0, 0, HEADS, SIZE]), "merge": np.array([0, 0, WIDTH])}
    project = " ".join(f"{name}0 = MatMul(x, w{name}) {name} = Add({name}0, b{name})" for name in "qkv")
    split = " ".join(f"{name}1 = Reshape({name}, split) {name}2 = {HEADS_FIRST}({name}1)" for name in "qkv")
    forms = {
        "MatMuls": f"""{project} {split} s = com.microsoft.FusedMatMul<transB = 1, alpha = 0.125>(q2, k2)
            m = Add(s, bias) p = Softmax(m) o = MatMul(p, v2) t = {HEADS_FIRST}(o) y = Reshape(t, merge)""",
        "MultiHeadAttention": f"""{project}
            y = com.microsoft.MultiHeadAttention<num_heads = {HEADS}>(q, k, v, "", "", bias)""",
        "Attention-23": f"{project} y = Attention<q_num_heads = {HEADS}, kv_num_heads = {HEADS}>(q, k, v, bias)",
        "packed Attention": f'y = com.microsoft.Attention<num_heads = {HEADS}>(x, packed, biases, "", "", bias)',
    }
    inputs = {"x": normal(1, tokens, WIDTH), "bias": normal(1, 1, tokens, tokens)}
    return Choice(f"{HEADS} heads with projections, {tokens} tokens", inputs, weights, forms)


def grouped_attention(new: int, past: int) -> Choice:
    heads = KEY_HEADS * GROUP
    inputs = {"q": normal(1, heads, new, SIZE), "bias": normal(1, 1, new, past + new)}
    inputs |= {"tiled": normal(1, 1, GROUP * new, past + new)}
    for name in "kv":
        inputs |= {name: normal(1, KEY_HEADS, new, SIZE), f"past_{name}": normal(1, KEY_HEADS, past, SIZE)}
    weights = {
        "rows": np.array([0, KEY_HEADS, -1, SIZE]),
        "heads": np.array([0, heads, -1, SIZE]),
        "two": np.array([2]),
    }
    weights |= {"copies": np.array([1, 1, GROUP, 1, 1]), "merge": np.array([0, 0, heads * SIZE])}
    append = "K = Concat<axis = 2>(past_k, k) V = Concat<axis = 2>(past_v, v)"
    repeat = " ".join(
        f"{n}1 = Unsqueeze({n}, two) {n}2 = Expand({n}1, copies) {n}3 = Reshape({n}2, heads)" for n in "KV"
    )
    forms = {
        "MultiHeadAttention, keys repeated": f"""{append} {repeat} t = {HEADS_FIRST}(q) r = Reshape(t, merge)
            y = com.microsoft.MultiHeadAttention<num_heads = {heads}>(r, K3, V3, "", "", bias)""",
        "Attention-23": "y, K, V = Attention(q, k, v, bias, past_k, past_v)",
        "heads as rows": f"""{append} r = Reshape(q, rows)
            s = com.microsoft.FusedMatMul<transB = 1, alpha = 0.125>(r, K)
            m = Add(s, tiled) p = Softmax(m) o = MatMul(p, V) y = Reshape(o, heads)""",
    }
    return Choice(f"{heads}/{KEY_HEADS} heads, {new} new and {past} cached", inputs, weights, forms, "y, K, V")


def cache_in_place(key_heads: int, group: int, total: int) -> Choice:
    heads = key_heads * group
    inputs = {"q": normal(1, 1, heads * SIZE), "k": normal(1, 1, key_heads * SIZE), "v": normal(1, 1, key_heads * SIZE)}
    inputs |= {"past_k": normal(1, key_heads, total, SIZE), "past_v": normal(1, key_heads, total, SIZE)}
    weights = {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
    weights |= {"at": np.array([total - 1]), "valid": np.array([total]), "rows": np.array([0, key_heads, -1, SIZE])}
    append = " ".join(f"{n}4 = Reshape({n}, rows) {n.upper()} = TensorScatter(past_{n}, {n}4, at)" for n in "kv")
    forms = {
        "GroupQueryAttention": f"""y, K, V = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {key_heads}>(q, k, v, past_k, past_v, last, total)""",
        "TensorScatter, heads as rows": f"""{append} r = Reshape(q, rows)
            s = com.microsoft.FusedMatMul<transB = 1, alpha = 0.125>(r, K) p = Softmax(s) y = MatMul(p, V)""",
        "the same in Attention-24": f'{append} r = Reshape(q, rows) y = Attention(r, K, V, "", "", "", valid)',
    }
    name = f"{heads}/{key_heads} heads, {total - 1} cached in place, {LAYERS} layers"
    return Choice(name, inputs, weights, forms, "y, K, V", opset=24, in_place=True)


def projections(tokens: int) -> Choice:
    weights = {f"w{name}": normal(WIDTH, WIDTH) + ord(name) for name in "qkv"} | {"packed": normal(WIDTH, 3 * WIDTH)}
    forms = {
        "three MatMuls": " ".join(f"{name} = MatMul(x, w{name})" for name in "qkv"),
        "MatMul and Split": "all = MatMul(x, packed) q, k, v = Split<axis = 2, num_outputs = 3>(all)",
    }
    return Choice(f"projections, {tokens} tokens", {"x": normal(1, tokens, WIDTH)}, weights, forms, "q, k, v")


def residual_norm(tokens: int) -> Choice:
    forms = {
        "Add, LayerNormalization": "s = Add(x, r) y = LayerNormalization(s, w, w)",
        "SkipLayerNormalization": 'y, "", "", s = com.microsoft.SkipLayerNormalization(x, r, w, w)',
        "Add, RMS norm": "s = Add(x, r) y = SimplifiedLayerNormalization(s, w)",
        "its fused form": 'y, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(x, r, w)',
    }
    inputs = {name: normal(1, tokens, WIDTH) for name in "xr"}
    return Choice(f"residual norm, {tokens} tokens", inputs, {"w": normal(WIDTH)}, forms, "y, s")


def embedding_sum(tokens: int) -> Choice:
    weights = {"words": normal(3000, WIDTH), "places": normal(tokens, WIDTH), "w": normal(WIDTH)}
    forms = {
        "Gather, Add, LayerNormalization": "a = Gather(words, ids) s = Add(a, places) y = LayerNormalization(s, w, w)",
        "EmbedLayerNormalization": 'y, m = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", w, w)',
    }
    return Choice(f"embedding sum, {tokens} tokens", {"ids": np.arange(tokens, dtype=np.int32)[None]}, weights, forms)


def load(choice: Choice, nodes: str) -> Any:
    header = f'<ir_version: 11, opset_import: ["" : {choice.opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g () => ({choice.outputs}) {{ {nodes} }}")
    for name, array in choice.inputs.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, [None] * array.ndim))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in choice.weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def prepare(choice: Choice, nodes: str) -> Callable[[], object]:
    session = load(choice, nodes)
    if not choice.in_place:
        return lambda: session.run(None, choice.inputs)
    layers = []
    for _ in range(LAYERS):
        binding = session.io_binding()
        buffers = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a.copy()) for name, a in choice.inputs.items()}
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
        binding.bind_output("y")
        binding.bind_ortvalue_output("K", buffers["past_k"])
        binding.bind_ortvalue_output("V", buffers["past_v"])
        layers.append((binding, buffers))  # A binding does not keep its buffers alive.
    return lambda: [session.run_with_iobinding(binding) for binding, _ in layers]


def measure(choice: Choice) -> str:
    """The forms take turns, so that they share the machine's noise."""
    runs = {name: prepare(choice, nodes) for name, nodes in choice.forms.items()}
    best = dict.fromkeys(runs, float("inf"))
    end = time.monotonic() + SECONDS_PER_CHOICE
    while time.monotonic() < end:
        for name, run in runs.items():
            start = time.thread_time()
            run()
            best[name] = min(best[name], time.thread_time() - start)
    return "; ".join(f"{name} {seconds * 1e6:,.0f}" for name, seconds in best.items())


def main() -> None:
    choices = [self_attention(128), self_attention(512), grouped_attention(1, 4096), grouped_attention(512, 0)]
    choices += [cache_in_place(3, 3, 4097), cache_in_place(2, 7, 4097), projections(128)]
    choices += [residual_norm(128), embedding_sum(128)]
    print(f"ONNX Runtime {onnxruntime.__version__}\n")
    print(tabulate([(choice.name, measure(choice)) for choice in choices], ["Block", "Microseconds"], "github"))


if __name__ == "__main__":
    main()
