"""The inputs that the fuzzers start from."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.soak.generate import generate

ROOT = Path(__file__).parents[2]
MAX_BYTES = {"wire": 10000, "pipeline": 2000, "model": 12000}

# The names are those of the model in pipeline_fuzzer.cc.
STEPS = [
    {"pass": "set-shapes", "inputs": {"x": [1, "n", 2]}, "sizes": {"tokens": 3}, "rename": {"batch": "b"}},
    {"pass": "set-shapes", "sizes": {"batch": 65536, "tokens": 4294967296}},
    {"pass": "set-inputs", "values": {"flag": True, "size": -1}},
    {"pass": "set-inputs", "values": {"x": 0.5}},
    {"pass": "extract", "inputs": ["hidden"], "outputs": ["product"]},
    {"pass": "simplify", "skip": ["identity"], "max_growth": "1.5KiB", "max_total_growth": 2e9},
    {"pass": "reshard", "layout": "shards", "max_shard_size": "2GB", "size_threshold": 0},
    {"pass": "convert-opset", "opset": 11},
    {"pass": "downgrade-ir", "ir_version": 7},
    {"pass": "keep-last-logits", "output": "logits"},
    {"pass": "int4", "bits": 8, "block_size": 16, "embeddings": True, "exclude_nodes": ["h*d?n"]},
    {"pass": "int8", "weight_type": "uint8", "exclude_ops": ["Gather"]},
    {"pass": "fuse", "generation": True},
]
OLIVE_PASSES = [
    {"type": "OrtTransformersOptimization", "num_heads": 2, "optimization_options": {"enable_gelu": False}},
    {"type": "OnnxDynamicQuantization", "config": {"weight_type": "QUInt8", "op_types_to_quantize": ["MatMul"]}},
    {"type": "OnnxMatMul4Quantizer", "block_size": 32, "save_as_external_data": True, "size_threshold": 1},
    {"type": "OnnxFloatToFloat16", "op_block_list": ["Relu"]},
    {"type": "OnnxOpVersionConversion", "target_opset": 13},
    {"type": "OnnxConversion", "external_data_name": "d"},
]


def pipeline_seeds() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted(ROOT.glob("configs/*.json")))
    yield b"simplify, fuse"
    for step in STEPS:
        yield json.dumps([step, "simplify"]).encode()
        yield json.dumps({"version": 1, "target": "ort-1.20", "provider": "cpu", "passes": [step]}).encode()
    for olive_pass in OLIVE_PASSES:
        model = {"type": "ONNXModel", "model_path": "m", "onnx_file_name": "m.onnx"}
        systems = {"s": {"execution_providers": ["CPUExecutionProvider"]}}
        engine = {"output_dir": "o", "target": "s", "pass_flows": [["a"]]}
        yield json.dumps({"input_model": model, "passes": {"a": [olive_pass]}}).encode()
        yield json.dumps({"systems": systems, "passes": {"a": olive_pass}, "engine": engine}).encode()


def pipeline_dictionary() -> str:
    """Every word that the readers know, as a JSON string."""
    sources = [ROOT / "configs" / "pipeline.schema.json", *ROOT.glob("tools/peers/*.cc")]
    words = {word for source in sources for word in re.findall(r'"([\w$.-]{2,40})"', source.read_text())}
    literals = ["true", "false", "null", "[]", "{}", "-1", "1e308", "9223372036854775807", "-9223372036854775808"]
    return "".join(json.dumps(token) + "\n" for token in [*sorted(f'"{word}"' for word in words), *literals])


def wire_seeds() -> Iterator[bytes]:
    """A tensor large enough to be left in the file, in each encoding and in each place where one can lie."""
    tensors = [numpy_helper.from_array(np.ones(1024, np.float32), "w")]
    for dtype, count in (("FLOAT", 1024), ("DOUBLE", 512), ("INT64", 2080), ("UINT32", 2080), ("INT16", 2080)):
        tensors.append(helper.make_tensor("w", getattr(TensorProto, dtype), [count], [200] * count))
    tensors.append(TensorProto(name="w", data_type=99, dims=[1200], float_data=[1] * 1200))
    tensors.append(TensorProto(name="w", data_type=TensorProto.STRING, dims=[1], string_data=[b"s" * 4200]))
    location = onnx.StringStringEntryProto(key="location", value="data")
    tensors.append(TensorProto(name="w", data_type=1, data_location=TensorProto.EXTERNAL, external_data=[location]))
    for tensor in tensors:
        sparse = onnx.SparseTensorProto(values=tensor, indices=tensors[3], dims=[999])
        inner = helper.make_graph([], "inner", [], [], [tensor])
        function = onnx.FunctionProto(name="F", attribute_proto=[helper.make_attribute("a", tensor)])
        graphs = [inner, helper.make_graph([], "g", [], [], sparse_initializer=[sparse])]
        for value in (tensor, [tensor], sparse, [sparse], inner, [inner]):
            graphs.append(helper.make_graph([helper.make_node("Op", [], ["y"], a=value)], "g", [], []))
        yield from (helper.make_model(graph).SerializeToString() for graph in graphs)
        function.node.extend(graphs[2].node)
        yield helper.make_model(helper.make_graph([], "g", [], []), functions=[function]).SerializeToString()


def backend_models() -> Iterator[onnx.ModelProto]:
    """A few of ONNX's own tests for each operator, with no inputs constant, all but the first, and all."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    seen: Counter[str] = Counter()
    for case in cases:
        assert case.model and case.data_sets
        model, operator = case.model, case.model.graph.node[-1].op_type
        seen[operator] += 1
        if seen[operator] > 3 and len(model.graph.node) == 1 and seen[operator] % 5:
            continue
        yield model
        for kept in (1, 0):
            for index, value in reversed(list(enumerate(case.data_sets[0][0]))):
                if kept <= index < len(model.graph.input) and isinstance(value, np.ndarray):
                    model.graph.initializer.append(numpy_helper.from_array(value, model.graph.input.pop(index).name))
            yield model


def model_seeds() -> Iterator[bytes]:
    yield from (model.SerializeToString() for model in backend_models())
    yield from (generate(seed)[0].SerializeToString() for seed in range(600))


SEEDS = {"wire": wire_seeds, "pipeline": pipeline_seeds, "model": model_seeds}
