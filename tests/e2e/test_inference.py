"""Inferred types and shapes against ONNX's backend node tests, and against ONNX Runtime on real kernels."""

import json
from collections import Counter, defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness import NEWEST, optimize, ortopt, random_feed, save_model
from tests.e2e.backend_cases import backend_cases
from tests.soak.shapes import Sizes, with_all_values_as_outputs, wrong_shapes

OLDEST_OPSET = 7


@pytest.fixture(scope="module")
def cases_by_opsets():
    groups = defaultdict(list)
    for case in backend_cases():
        opsets = {opset.domain: opset.version for opset in case.model.opset_import}
        if opsets.get("", OLDEST_OPSET) >= OLDEST_OPSET:
            groups[tuple(sorted(opsets.items()))].append(case)
    return groups


def side_by_side(cases, opsets, symbolic):
    """One model of all the cases, with its feed and expected values. Small operands become constants."""
    whole, feed, expected = onnx.GraphProto(name="cases"), {}, {}
    for case in cases:
        graph = onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        whole.node.extend(graph.node)
        whole.initializer.extend(graph.initializer)
        inputs, outputs = case.data_sets[0]
        for index, (declared, value) in enumerate(zip(graph.input, inputs, strict=True)):
            is_data = index == 0 and graph.node[0].op_type not in ("ConstantOfShape", "Range")
            if isinstance(value, np.ndarray) and value.ndim <= 1 and value.dtype.kind in "if" and not is_data:
                whole.initializer.append(numpy_helper.from_array(value, declared.name))
                continue
            for axis, dim in enumerate(declared.type.tensor_type.shape.dim if symbolic else []):
                dim.dim_param = f"d{len(feed)}_{axis}"
            whole.input.append(declared)
            feed[declared.name] = value
        # The outputs are read, but not declared, so that inference has no hints.
        for declared, value in zip(graph.output, outputs, strict=True):
            whole.node.append(onnx.helper.make_node("Identity", [declared.name], [f"{declared.name}/copy"]))
            expected[declared.name] = value
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
    return onnx.helper.make_model(whole, opset_imports=imports, ir_version=13), feed, expected


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_backend_node_tests_have_the_inferred_shapes(tmp_path, cases_by_opsets, symbolic):
    source, result = tmp_path / "cases.onnx", tmp_path / "inferred.onnx"
    wrong, counts = [], Counter()
    for opsets, cases in cases_by_opsets.items():
        model, feed, expected = side_by_side(cases, opsets, symbolic)
        onnx.save(model, source)
        report = json.loads(ortopt(source, "-o", result, "--passes", "infer-shapes", "--json").stdout)
        wrong += report["defects"]
        graph = onnx.load(result).graph
        declared = {value.name: value for value in graph.value_info}
        sizes = Sizes()
        sizes.bind_inputs(graph, feed)
        for name, value in expected.items():
            if not isinstance(value, np.ndarray):
                continue
            info = declared.get(name, onnx.ValueInfoProto())
            wrong += filter(None, [sizes.complaint(info, value)])
            tensor = info.type.tensor_type
            sized = tensor.HasField("shape") and not any(dim.dim_param.startswith("dim_") for dim in tensor.shape.dim)
            counts.update(outputs=1, typed=tensor.elem_type != 0, ranked=tensor.HasField("shape"), sized=sized)
    print(dict(counts))
    assert not wrong, "\n".join(wrong)
    assert counts["typed"] > 0.9 * counts["outputs"]
    assert counts["sized"] > (0.75 if symbolic else 0.85) * counts["outputs"]


def test_every_value_of_gpt2_has_its_inferred_shape(gpt2_tiny):
    inferred = onnx.load(optimize(gpt2_tiny, passes=["infer-shapes"]))
    exposed = gpt2_tiny.with_name("exposed.onnx")
    onnx.save(with_all_values_as_outputs(inferred), exposed)
    assert all(value.type.tensor_type.HasField("shape") for value in inferred.graph.value_info)
    for batch, new, past in [(1, 1, 0), (2, 3, 0), (3, 1, 5), (2, 4, 3)]:
        sizes = {"batch_size": batch, "sequence_length": new, "past_sequence_length": past}
        feed = random_feed(gpt2_tiny, **sizes, total_sequence_length=past + new)
        assert wrong_shapes(inferred, feed, NEWEST.run(exposed, feed)) == []


CONTRIB = """<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
g (float[B,S,16] x, float[B,S,8] kv, float[B,2,P,8] past, float[B,1,P,8] past_kv, float[2,B,2,P,8] both, float[16] row,
   float[16,48] qkv, float[48] qkv_bias, int32[B,S] ids, float[9,16] table, uint8[6,1,8] codes, float[6] scales,
   uint8[9,8] packed, float[9,1] steps, int8[16,6] w8, uint8[B,4,S,7] image, float[4,4,1,3] kernel, float[9,4] angles)
  => (float[B,S,16] y) <float unit = {0.1}, uint8 zero = {0}, int64[1] l1 = {1}, int64[1] l0 = {0}> {
  y = com.microsoft.BiasGelu(x, row)
  skip, "", "", sum = com.microsoft.SkipLayerNormalization(x, y, row)
  rms, rms_inverse = SimplifiedLayerNormalization(x, row)
  norm, mean, inverse = LayerNormalization<axis = -1>(x, row)
  embedded, mask_index, embedding_sum = com.microsoft.EmbedLayerNormalization(ids, "", table, table, "", row, row)
  turned = com.microsoft.RotaryEmbedding(x, l0, angles, angles)
  projected, present = com.microsoft.Attention<num_heads = 2>(x, qkv, qkv_bias, "", both)
  mha, mha_k, mha_v = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", past, past)
  narrow = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, kv)
  standard, k, v, qk = Attention<q_num_heads = 2, kv_num_heads = 1>(x, kv, kv, "", past_kv, past_kv)
  lengths = Shape<start = 2, end = 3>(k)
  total = Cast<to = 6>(lengths)
  last = Sub(lengths, l1)
  batch = Shape<end = 1>(x)
  each = Expand(last, batch)
  ends = Cast<to = 6>(each)
  gqa, gqa_k, gqa_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
      x, kv, kv, past_kv, past_kv, ends, total)
  fused = com.microsoft.FusedMatMul<transA = 1>(x, kv)
  batched = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)
  nbits = com.microsoft.MatMulNBits<K = 16, N = 6, bits = 4, block_size = 16>(x, codes, scales)
  gathered = com.microsoft.GatherBlockQuantized<block_size = 16>(packed, ids, steps)
  dynamic = com.microsoft.DynamicQuantizeMatMul(x, w8, scales)
  q, q_scale, q_zero = DynamicQuantizeLinear(x)
  to_float = com.microsoft.MatMulIntegerToFloat(q, w8, q_scale, scales)
  added = com.microsoft.QLinearAdd(q, unit, zero, q, unit, zero, unit, zero)
  joined = com.microsoft.QLinearConcat<axis = 1>(unit, zero, q, unit, zero, q, unit, zero)
  pooled = com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(image, unit, zero, unit, zero)
  averaged = com.microsoft.QLinearAveragePool<kernel_shape = [1, 3], strides = [2, 2]>(image, unit, zero, unit, zero)
  real = DequantizeLinear(image, unit)
  convolved = com.microsoft.FusedConv<activation = "Relu", strides = [2, 1]>(real, kernel)
}"""


def test_contrib_operators_have_their_inferred_shapes(tmp_path):
    source = save_model(tmp_path, CONTRIB)
    inferred = onnx.load(optimize(source, passes=["infer-shapes"]))
    onnx.save(with_all_values_as_outputs(inferred), tmp_path / "exposed.onnx")
    vague = [
        value.name
        for value in inferred.graph.value_info
        if not value.type.tensor_type.HasField("shape") or 'dim_param: "dim_' in str(value)
    ]
    assert not vague
    assert len(inferred.graph.value_info) >= sum(bool(name) for node in inferred.graph.node for name in node.output) - 1
    for batch, new, past in [(1, 3, 2), (3, 1, 4)]:
        feed = random_feed(source, B=batch, S=new, P=past)
        assert wrong_shapes(inferred, feed, NEWEST.run(tmp_path / "exposed.onnx", feed)) == []
