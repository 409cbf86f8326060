"""optimize(), simplify(), and the examples of the docs."""

import ast
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import harness
import ortopt
from harness import GPT2_TINY, NEWEST, ROOT, assert_same_outputs, count_operators, normal, save_model

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
LINEAR = HEADER + "g (float[N, 512] x) => (float[N, 640] y) { a = Identity(x) y = MatMul(a, w) }"
W = normal(512, 640)


@pytest.fixture
def linear(tmp_path):
    return save_model(tmp_path, LINEAR, {"w": W})


def test_every_way_in_and_out_gives_the_bytes_of_the_command(tmp_path):
    harness.ortopt(GPT2_TINY, "-o", tmp_path / "command.onnx")
    want = (tmp_path / "command.onnx").read_bytes()
    for source in (GPT2_TINY, str(GPT2_TINY), onnx.load(GPT2_TINY), GPT2_TINY.read_bytes()):
        report = ortopt.optimize(source, tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == want
        assert report["after"]["bytes"] == len(want)
        assert ortopt.optimize(source) == onnx.ModelProto.FromString(want)


@pytest.mark.parametrize(
    "pipeline", ["simplify", ["simplify"], [{"pass": "simplify", "skip": []}], {"passes": ["simplify"]}]
)
def test_forms_of_a_pipeline(linear, pipeline):
    assert ortopt.load(linear).run(pipeline)["after"]["operators"] == {"MatMul": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipeline": "defualt"}, "default"),
        ({"pipeline": ["simplfy"]}, "simplify"),
        ({"pipeline": [{"pass": "fuse", "skp": []}]}, "skp"),
        ({"pipeline": {"passes": [print]}}, "plain list"),
        ({"target": "tensorrt"}, "tensorrt"),
        ({"verify": ortopt.Verify(rtol=-1)}, "rtol"),
    ],
)
def test_wrong_pipelines(linear, arguments, message):
    with pytest.raises(ortopt.PipelineError, match=message):
        ortopt.optimize(linear, **arguments)


def test_errors_have_our_types_and_pickle(linear, tmp_path):
    with pytest.raises(ortopt.ModelError, match=r"missing\.onnx") as caught:
        ortopt.optimize(tmp_path / "missing.onnx", tmp_path / "out.onnx")
    assert type(pickle.loads(pickle.dumps(caught.value))) is ortopt.ModelError
    for damaged in (b"", linear.read_bytes()[:1000], onnx.ModelProto()):
        with pytest.raises(ortopt.ModelError):
            ortopt.load(damaged)
    with pytest.raises(ortopt.OptimizeError):
        ortopt.optimize(linear, linear / "below-a-file.onnx")


def test_weights_are_views(linear):
    view = ortopt.load(linear).weights["w"]  # It outlives the model.
    np.testing.assert_array_equal(view, W)
    assert not view.flags.writeable
    mapped = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(linear) in line]
    assert any(int(low, 16) <= view.ctypes.data < int(high, 16) for low, high in (m.split("-") for m in mapped))

    assert np.shares_memory(ortopt.load(onnx.parser.parse_model(LINEAR), weights={"w": W}).weights["w"], W)


@pytest.mark.parametrize(
    "array",
    [
        W[::2, 1::3].T,
        W[0].astype(">f4"),
        W[0].astype(ml_dtypes.bfloat16),
        W[0].astype(ml_dtypes.float8_e4m3fn),
        W[0] > 0,
        np.array(7),
        np.zeros((0, 3), np.float16),
        np.array([["é", ""]], dtype=object),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_round_trip(linear, array):
    model = ortopt.load(linear)
    model.add_output(model.graph.add_weight("extra", array))
    stored = model.to_proto().graph.initializer[-1]
    for got in (onnx.numpy_helper.to_array(stored), ortopt.load(model.to_bytes()).weights[stored.name]):
        assert (got.shape, got.dtype.name, got.tolist()) == (array.shape, array.dtype.name, array.tolist())


def test_weights_beside_a_weightless_graph(linear, tmp_path):
    graph = onnx.parser.parse_model(LINEAR.replace(" x)", " x, float[512, 640] w)", 1))
    report = ortopt.optimize(graph, tmp_path / "out.onnx", weights={"w": W.copy()}, verify=True)
    assert report["verification"]["verdict"] == "passed"
    assert_same_outputs(linear, tmp_path / "out.onnx", runtimes=[NEWEST])
    for weights in ({"w": W.T}, {"w": W, "typo": W}):
        with pytest.raises(ortopt.ModelError):
            ortopt.load(graph, weights=weights)


def test_arrays_above_protobufs_limit_go_to_a_data_file(tmp_path):
    rows = 2**19 + 1
    graph = onnx.parser.parse_model(HEADER + "g (int64[N] i) => (float[N, 1024] y) { y = Gather(w, i) }")
    table = np.zeros((rows, 1024), np.float32)  # Untouched pages take no memory.
    table[-1] = 1
    model = ortopt.load(graph, weights={"w": table})
    with pytest.raises(ortopt.OptimizeError, match="2 GiB"):
        model.to_proto()
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        model.save(Path(folder, "large.onnx"))
        assert Path(folder, "large.onnx").stat().st_size < 1000
        assert ortopt.load(Path(folder, "large.onnx")).weights["w"][-2:, 0].tolist() == [0, 1]


def test_other_threads_run_meanwhile_and_cannot_touch_the_model():
    model = ortopt.load(GPT2_TINY)
    node = model.graph.nodes()[0]
    thread = threading.Thread(target=model.run, args=[["simplify"] * 20])
    thread.start()
    refusals = set()
    while thread.is_alive():
        try:
            assert node.op
        except ortopt.StaleError as error:
            refusals.add(str(error))
    assert any("busy" in refusal for refusal in refusals)


def test_an_interrupt_stops_the_pipeline(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ortopt.optimize(GPT2_TINY, tmp_path / "out.onnx", pipeline=[lambda _: timer.start(), *["simplify"] * 5000])
    assert not list(tmp_path.iterdir())


def test_simplify_checks_with_inputs_of_any_name():
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] file) => (float[2] y) { y = Relu(file) }'
    assert ortopt.simplify(onnx.parser.parse_model(text), 1, input_data={"file": normal(2)})[1]


def test_simplify_stands_in_for_onnxsim(linear, tmp_path):
    source = onnx.load(linear)
    result, ok = ortopt.simplify(source, 3, overwrite_input_shapes={"x": [2, 512]}, input_data={"x": normal(2, 512)})
    assert ok
    assert [node.op_type for node in result.graph.node] == ["MatMul"]
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert source == onnx.load(linear)

    result, ok = ortopt.simplify(GPT2_TINY, tensor_size_threshold="1.5GB", skip_fuse_bn=True)
    assert ok and {node.domain for node in result.graph.node} == {""}
    assert len(result.graph.node) < sum(count_operators(GPT2_TINY).values()) / 2
    with pytest.raises(ortopt.PipelineError, match="no_such_pass"):
        ortopt.simplify(source, skipped_optimizers=["no_such_pass"])


def test_simplify_can_skip_folding(tmp_path):
    source = save_model(
        tmp_path, HEADER + "g (float[2] x) => (float[2] y) { e = Neg(w) y = Min(x, e) }", {"w": W[0, :2]}
    )
    assert [len(ortopt.simplify(source, skip_constant_folding=skip)[0].graph.node) for skip in (False, True)] == [1, 2]


def test_simplify_does_not_claim_a_check_that_it_could_not_make():
    text = '<ir_version: 8, opset_import: ["" : 17, "my" : 1]> g (float[2] x) => (float[2] y) { y = my.Op(x) }'
    with pytest.warns(ortopt.ModelWarning):
        assert ortopt.simplify(onnx.parser.parse_model(text), check_n=1)[1] is False


def test_the_stub_lists_what_the_module_has():
    stub = ast.parse((ROOT / "python/ortopt/_core.pyi").read_text())
    for owner, body in [(ortopt._core, stub.body)] + [
        (getattr(ortopt._core, item.name), item.body) for item in stub.body if isinstance(item, ast.ClassDef)
    ]:
        declared = {item.name for item in body if isinstance(item, ast.ClassDef | ast.FunctionDef)}
        assert declared == {name for name in dir(owner) if name[0] != "_"} - {"VERSION"}


def test_the_examples_of_the_docs(tmp_path):
    pages = "".join((ROOT / page).read_text() for page in ("README.md", "docs/python.md"))
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    (tmp_path / "model.onnx").write_bytes(GPT2_TINY.read_bytes())
    # Given with -c, so that Dask's workers do not run the script again as they start.
    environment = {**os.environ, "PYTHONPATH": str(Path(ortopt.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (tmp_path / "out-dask/linear.onnx").exists()
