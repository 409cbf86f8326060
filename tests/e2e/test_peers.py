"""The flags of ONNX Runtime's optimizer, onnxsim and onnxslim, and Olive's workflow files."""

import json

import onnx
import pytest

from harness import NEWEST, assert_same_outputs, count_operators, normal, ortopt, random_feed, save_model

CONV = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[N,2,4,4] x) => (float[N,2,4,4] y, int64[4] size) {
        c = Conv(x, w)
        b = BatchNormalization(c, v, v, v, v)
        y = Relu(b)
        size = Shape(x)
    }"""


@pytest.fixture
def conv(tmp_path):
    return save_model(tmp_path, CONV, {"w": normal(2, 2, 1, 1), "v": abs(normal(2)) + 1})


def test_the_runtimes_optimizer_command_works_as_it_stands(gpt2_tiny, tmp_path):
    out = tmp_path / "o.onnx"
    command = ["--input", gpt2_tiny, "--output", out, "--model_type", "gpt2", "--opt_level", 0]
    done = ortopt(*command, "--num_heads", 32, "--hidden_size", 4096, "--use_external_data_format", "--verify")
    assert "the graph has 4 heads of size 12; the graph wins" in done.stderr
    assert "attention 2/2" in done.stdout
    assert (tmp_path / "o.onnx_data").exists()

    assert ortopt(*command, "--num_heads", 4, "--hidden_size", 48, "--disable_attention", "--float16").stderr == ""
    assert count_operators(out)["Softmax"] == 2
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load(out).graph.initializer}
    assert json.loads(ortopt(*command, "--use_gpu", "--print-pipeline").stdout)["provider"] == "cuda"
    assert "--input_int32" in ortopt(*command, "--input_int32", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "operators"),
    [
        ("", "Conv Relu Shape"),
        ("3", "Conv Relu Shape"),
        ("3 --test-input-shape x:1,2,4,4", "Conv Relu Shape"),
        ("--skip-fuse-bn", "BatchNormalization Conv Relu Shape"),
        ("--skip-optimization", "BatchNormalization Conv Relu Shape"),
        ("--skip-optimization eliminate_identity", "Conv Relu Shape"),
        ("--skip-fusion-patterns FusionConvBN", "BatchNormalization Conv Relu Shape"),
        ("--overwrite-input-shape 1,2,4,4 --no-large-tensor", "Conv Identity Relu"),
        ("--input-shapes x:1,2,4,4 --model-check --size-threshold 100", "Conv Identity Relu"),
        ("--input-shapes x:1,2,4,4 --skip-constant-folding", "Conv Relu Shape"),
        ("--unused-output size --model-check", "Conv Relu"),
        ("--inputs b --outputs y", "Relu"),
    ],
)
def test_simplify_takes_the_flags_of_onnxsim_and_onnxslim(conv, tmp_path, flags, operators):
    ortopt("simplify", conv, tmp_path / "out.onnx", *flags.split())
    assert sorted(count_operators(tmp_path / "out.onnx")) == operators.split()


def test_simplify_emits_standard_operators_and_refuses_by_name(gpt2_tiny, conv, tmp_path):
    out = tmp_path / "out.onnx"
    assert "Verified" in ortopt("simplify", gpt2_tiny, out, 1).stdout
    assert {node.domain for node in onnx.load(out).graph.node} == {""}
    ortopt("simplify", conv, out, "--target-opset", 19, "--dtype", "fp16")
    result = onnx.load(out)
    assert (result.opset_import[0].version, result.graph.input[0].type.tensor_type.elem_type) == (19, 10)
    for flags in (["--cuda"], ["--skip-optimization", "fuse_everything"], ["--input-shapes", "x:1,two"]):
        assert flags[-1] in ortopt("simplify", conv, out, *flags, status=2).stderr


def test_a_printed_translation_gives_the_same_bytes(conv, tmp_path):
    command = ["simplify", conv, tmp_path / "out.onnx", "--unused-output", "size", "--input-shapes", "x:1,2,4,4"]
    ortopt(*command)
    (tmp_path / "p.json").write_text(ortopt(*command, "--print-pipeline").stdout)
    ortopt("--pipeline", tmp_path / "p.json", "-o", tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "out.onnx").read_bytes()


OLD_WORKFLOW = {
    "input_model": {"type": "ONNXModel", "config": {"model_path": "model.onnx"}},
    "passes": {
        "z": {"type": "OnnxModelOptimizer"},
        "a": {"type": "OnnxDynamicQuantization", "disable_search": True, "config": {"weight_type": "QUInt8"}},
    },
    "engine": {"output_dir": "out", "search_strategy": False, "execution_providers": ["CPUExecutionProvider"]},
}
WORKFLOW = {
    "input_model": {"type": "ONNXModel", "model_path": "model.onnx"},
    "systems": {"local": {"type": "LocalSystem", "accelerators": [{"execution_providers": ["CPUExecutionProvider"]}]}},
    "target": "local",
    "passes": {
        "z": [{"type": "OnnxPeepholeOptimizer"}],
        "a": {"type": "onnxdynamicquantization", "precision": "uint8", "nodes_to_quantize": None},
    },
    "output_dir": "out",
}
LINEAR = '<ir_version: 8, opset_import: ["" : 17]> g (float[N,128] x) => (float[N,64] y) { y = MatMul(x, w) }'


def write_workflow(folder, workflow):
    (folder / "workflows").mkdir(exist_ok=True)
    (folder / "workflows" / "olive.json").write_text(json.dumps(workflow, indent=1))
    return folder / "workflows" / "olive.json"


def test_both_shapes_of_an_olive_workflow_give_one_pipeline_in_the_order_written(tmp_path):
    source = save_model(tmp_path, LINEAR, {"w": normal(128, 64)})
    printed = []
    for workflow in (OLD_WORKFLOW, WORKFLOW):
        file = write_workflow(tmp_path, workflow)
        printed.append(json.loads(ortopt("--pipeline", file, "--print-pipeline", cwd=tmp_path).stdout))
    assert printed[0] == printed[1]
    assert (printed[0]["provider"], printed[0]["passes"][-1]["weight_type"]) == ("cpu", "uint8")
    ortopt("--pipeline", file, cwd=tmp_path)
    assert "MatMul" not in count_operators(tmp_path / "out" / "model.onnx")
    assert_same_outputs(source, tmp_path / "out" / "model.onnx", rtol=0, atol=0.6)


def test_an_export_step_is_skipped_with_a_note_and_the_others_run(tmp_path):
    source, out = save_model(tmp_path, LINEAR, {"w": normal(128, 64)}), tmp_path / "out.onnx"
    passes = {
        "export": {"type": "OnnxConversion", "target_opset": 17},
        "fuse": {"type": "OrtTransformersOptimization", "optimization_options": {"enable_gelu": False}},
        "opset": {"type": "OnnxOpVersionConversion", "target_opset": 18},
        "int4": {"type": "OnnxBlockWiseRtnQuantization"},
        "half": {"type": "OnnxFloatToFloat16", "keep_io_types": True, "save_as_external_data": True},
    }
    file = write_workflow(tmp_path, {"input_model": {"type": "HfModel", "model_path": "gpt2"}, "passes": passes})
    assert "no model" in ortopt("--pipeline", file, "-o", out, status=2).stderr
    assert "'export' exports to ONNX, so it is skipped" in ortopt("--pipeline", file, source, "-o", out).stderr
    result = onnx.load(out)
    (product,) = (node for node in result.graph.node if node.op_type == "MatMulNBits")
    assert onnx.helper.get_node_attr_value(product, "block_size") == 128
    assert {opset.domain: opset.version for opset in result.opset_import}[""] == 18
    assert (tmp_path / "out.onnx_data").exists()
    assert NEWEST.run(out, random_feed(source))["y"].dtype == "float32"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"passes": {"q": {"type": "OnnxStaticQuantization"}}}, "'q' has the type 'OnnxStaticQuantization'"),
        ({"passes": {"f": {"type": "OrtTransformersOptimization", "input_int32": True}}}, "sets 'input_int32'"),
        ({"passes": {"f": {"type": "OrtTransformersOptimization", "float16": "yes"}}}, "for 'float16'"),
        ({"passes": {"q": {"type": "OnnxDynamicQuantization", "op_types_to_quantize": ["Conv"]}}}, "quantizes Conv"),
        ({"target": "gpu_box"}, "targets 'gpu_box'"),
        ({"search_strategy": {"sampler": "tpe"}}, "sets 'search_strategy'"),
        ({"execution_providers": ["QNNExecutionProvider"]}, "QNNExecutionProvider"),
    ],
)
def test_what_olive_does_and_ortopt_does_not_is_refused_by_name(tmp_path, change, words):
    error = ortopt("--pipeline", write_workflow(tmp_path, WORKFLOW | change), status=1, cwd=tmp_path).stderr
    assert "olive.json:" in error
    assert words in error


def test_the_storage_keys_of_a_skipped_export_step_hold(tmp_path):
    source = save_model(tmp_path, LINEAR, {"w": normal(128, 64)})
    export = {"type": "OnnxConversion", "save_as_external_data": True, "external_data_name": "w.bin"}
    file = write_workflow(tmp_path, {"passes": {"export": export}})
    assert "not called 'w.bin'" in ortopt("--pipeline", file, source, "-o", tmp_path / "out.onnx").stderr
    assert (tmp_path / "out.onnx_data").exists()


def test_a_tolerance_without_a_check_gets_a_note(conv, tmp_path):
    assert "no effect" in ortopt("simplify", conv, tmp_path / "out.onnx", "--check-rtol", 1).stderr
