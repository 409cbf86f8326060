"""Inferred types and shapes against ONNX's backend node tests, and against ONNX Runtime on the sample model."""

import json
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from harness import NEWEST, optimize, ortopt, random_feed
from tests.soak.shapes import Sizes, with_all_values_as_outputs, wrong_shapes

OLDEST_OPSET = 7


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if np.isscalar(value) else value


@pytest.fixture(scope="module")
def cases_by_opsets():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    groups = defaultdict(list)
    for case in cases:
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
        inputs, outputs = ([as_value(value) for value in side] for side in case.data_sets[0])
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
