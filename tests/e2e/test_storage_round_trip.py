"""`--pipeline copy` changes nothing but storage."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import TensorProto, helper, numpy_helper
from weight_files import copy, move_out

from harness import GPT2_TINY, normal

TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
NUMERIC_TYPES = [code for code in range(TensorProto.FLOAT, TensorProto.INT2 + 1) if code != TensorProto.STRING]
UNKNOWN_FIELD = b"\xc2\x3e\x03new"  # Number 1000.


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from messages(inner)


def numeric_tensors(model):
    return [m for m in messages(model) if isinstance(m, TensorProto) and m.data_type in NUMERIC_TYPES]


def load_as_raw(path):
    """The model's bytes, with every tensor inline as raw data."""
    model = onnx.load(path, load_external_data=False)
    for tensor in numeric_tensors(model):
        if tensor.external_data:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        elif not tensor.HasField("raw_data"):
            tensor.raw_data = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        for field in (*TYPED_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
    return model.SerializeToString()


def assert_round_trip(folder, model):
    """Inline or as it came, then through a data file, and inline again."""
    paths = [folder / f"{index}.onnx" for index in range(4)]
    paths[0].write_bytes(model.SerializeToString())
    expected = load_as_raw(paths[0])
    for index, reshard in enumerate([None, {"size_threshold": 0}, {"layout": "inline"}]):
        copy(paths[index], paths[index + 1], reshard)
        assert load_as_raw(paths[index + 1]) == expected, reshard


def test_onnx_backend_models(tmp_path):
    """To spare thousands of runs, the graphs of models that are otherwise equal travel as subgraphs of one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow on purpose as they compute their outputs.
        cases = onnx.backend.test.loader.load_model_tests(kind="node")
    assert len(cases) > 1_000
    graphs = defaultdict(list)
    for case in cases:
        rest = onnx.ModelProto.FromString(case.model.SerializeToString())
        rest.ClearField("graph")
        graphs[rest.SerializeToString()].append(case.model.graph)
    models = [onnx.load(path) for path in (Path(onnx.backend.test.__file__).parent / "data").rglob("*.onnx")]
    for rest, group in graphs.items():
        models.append(onnx.ModelProto.FromString(rest))
        models[-1].graph.node.append(helper.make_node("Holder", [], [], graphs=group))

    for index, model in enumerate(models):
        source, result = tmp_path / f"{index}.onnx", tmp_path / f"{index}.copy.onnx"
        source.write_bytes(model.SerializeToString())
        copy(source, result)
        assert result.read_bytes() == source.read_bytes() or load_as_raw(result) == load_as_raw(source), source


def test_an_exported_model(tmp_path):
    assert_round_trip(tmp_path, onnx.load(GPT2_TINY))


def holding(*initializers):
    graph = helper.make_graph([], "g", [], [], initializers)
    return helper.make_model(graph, ir_version=13, opset_imports=[helper.make_opsetid("", 25)])


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
def test_every_element_type(tmp_path, raw):
    tensors = []
    for code in NUMERIC_TYPES:
        dtype = helper.tensor_dtype_to_np_dtype(code)
        for count in (0, 1, 7, 40_001):  # The last is read from the file, in several blocks.
            numbers = np.random.default_rng(count).integers(-(2**62), 2**62, count) >> np.arange(count) % 62
            array = (numbers if dtype.kind in "biu" else (0.5 + numbers % 2 / 2).astype(np.float32)).astype(dtype)
            name = f"t{code}_{count}"
            tensors.append(
                numpy_helper.from_array(array, name) if raw else helper.make_tensor(name, code, [count], array)
            )
    assert_round_trip(
        tmp_path, holding(*tensors, helper.make_tensor("s", TensorProto.STRING, [2], [b"a" * 2_000, b""]))
    )


def test_an_element_type_from_the_future(tmp_path):
    tensors = [TensorProto(name=f"r{n}", data_type=99, dims=[n], raw_data=b"abc" * n) for n in (5, 5_000)]
    tensors += [TensorProto(name=f"t{n}", data_type=99, dims=[n], int32_data=range(n)) for n in (5, 5_000)]
    source = tmp_path / "m.onnx"
    source.write_bytes(holding(*tensors).SerializeToString())
    copy(source, tmp_path / "external.onnx", {})
    assert (tmp_path / "external.onnx_data").read_bytes() == tensors[1].raw_data
    copy(tmp_path / "external.onnx", tmp_path / "r.onnx", {"layout": "inline"})
    assert (tmp_path / "r.onnx").read_bytes() == source.read_bytes()


def tensors_everywhere():
    seeds = iter(range(100))

    def dense(name="inner"):
        return numpy_helper.from_array(normal(1_200, seed=next(seeds)), name)

    def sparse(name="sparse"):
        return helper.make_sparse_tensor(dense(name), numpy_helper.from_array(np.arange(1_200), "indices"), [2_000])

    def constant(name):
        return helper.make_node("Constant", [], [name], value=dense())

    def branch():  # Both use the same names, and read a value of the main graph.
        nodes = [constant("c"), helper.make_node("Sum", ["c", "k", "x"], ["o"])]
        return helper.make_graph(nodes, "branch", [], [floats("o")], [dense("k")])

    def floats(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", None, 1_200, ""])

    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.INT8, [2]))
    attributes = {"t": dense(), "ts": [dense(), dense()], "s": sparse(), "ss": [sparse()], "g": branch()}
    attributes |= {"gs": [branch(), branch()], "tp": sequence, "tps": [sequence], "f": -0.0, "texts": [b"\xff", b""]}
    nodes = [
        constant("a"),
        helper.make_node("Mystery", ["a", "", "w", "sparse", ""], ["", "b"], "m", domain="other", **attributes),
        helper.make_node("Call", ["b"], ["y"], domain="local", overload="v2"),
    ]
    inputs = [floats("x"), helper.make_value_info("list", sequence)]
    graph = helper.make_graph(
        nodes, "g", inputs, [floats("y"), floats("x")], [dense("w")], sparse_initializer=[sparse()]
    )
    graph.value_info.extend(floats(name) for name in ("b", "gone", "a", "x", "y"))

    body = [constant("c"), helper.make_node("LeakyRelu", ["c"], ["out"])]
    body[1].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid(domain, version) for domain, version in [("", 21), ("other", 1), ("local", 1)]]
    defaults = [helper.make_attribute("table", dense())]
    function = helper.make_function(
        "local", "Call", ["in"], ["out"], body, opsets[:1], ["slope"], defaults, overload="v2"
    )
    model = helper.make_model(graph, ir_version=11, opset_imports=opsets, functions=[function], producer_name="test")
    model.configuration.add(name="two", num_devices=2)
    model.graph.node[1].device_configurations.add(configuration_id="two")
    model.graph.quantization_annotation.add(tensor_name="w")
    return model


@pytest.mark.parametrize("external", [False, True])
def test_tensors_in_every_place(tmp_path, external):
    model = tensors_everywhere()
    for tensor in numeric_tensors(model) if external else []:
        move_out(tensor, tmp_path, "data.bin")
    assert_round_trip(tmp_path, model)


def test_annotations_and_unknown_fields_survive(tmp_path):
    model = tensors_everywhere()
    for message in list(messages(model)):
        message.MergeFromString(UNKNOWN_FIELD)
        for field in ("doc_string", "denotation"):
            if hasattr(message, field):
                setattr(message, field, "text")
        if hasattr(message, "metadata_props"):
            message.metadata_props.add(key="key", value="value")
    assert_round_trip(tmp_path, model)
