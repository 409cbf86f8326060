"""ONNX's backend tests give their expected outputs after the default pipeline, if the runtime gave them before."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR

from harness import NEWEST, RunError, ortopt
from tests.e2e.backend_cases import backend_cases


def as_given(case):
    defaults = {tensor.name for tensor in case.model.graph.initializer}
    names = [value.name for value in case.model.graph.input if value.name not in defaults]
    return case.model, dict(zip(names, case.data_sets[0][0], strict=True))


def with_constant_inputs(case):
    """Returns the model and what is left of its feed: a sequence or an optional has no constant."""
    model, feed = copy.deepcopy(as_given(case))
    del model.graph.input[:]
    for declared in case.model.graph.input:
        if not declared.type.HasField("tensor_type"):
            model.graph.input.append(declared)
        elif declared.name in feed:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(declared.name), declared.name))
    model.ir_version = max(model.ir_version, 4)  # Before that, an initializer had to be an input.
    return model, feed


def is_narrow(value):
    """Of a type that numpy has only through ml_dtypes, which the runtime neither takes nor returns."""
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def with_plain_types(path, feed, expected):
    """A copy in which narrow inputs are constants, and narrow outputs are cast to float."""
    model = onnx.load(path)
    graph, plain = model.graph, path.parent.with_name("plain.onnx")
    for declared in [value for value in graph.input if is_narrow(feed.get(value.name))]:
        graph.initializer.append(numpy_helper.from_array(feed[declared.name], declared.name))
        graph.input.remove(declared)
    for output in [output for output, value in zip(graph.output, expected, strict=True) if is_narrow(value)]:
        graph.node.append(onnx.helper.make_node("Cast", [output.name], [f"{output.name}/float"], to=1))
        output.name, output.type.tensor_type.elem_type = f"{output.name}/float", onnx.TensorProto.FLOAT
    onnx.save(model, plain)
    feed = {name: value for name, value in feed.items() if not is_narrow(value)}
    return plain, feed, [value.astype(np.float32) if is_narrow(value) else value for value in expected]


def is_expected(got, want, case):
    if isinstance(want, list):
        return len(got) == len(want) and all(is_expected(*pair, case) for pair in zip(got, want, strict=True))
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        return got is want
    if want.dtype.kind != "f":
        return (got.dtype == want.dtype or want.dtype.kind in "OU") and np.array_equal(got, want)
    return (got.dtype, got.shape) == (want.dtype, want.shape) and np.allclose(got, want, case.rtol, case.atol, True)


def complaint(path, feed, case, optimize):
    """Empty if the model gives the expected outputs."""
    expected = case.data_sets[0][1]
    if any(map(is_narrow, [*feed.values(), *expected])):
        path, feed, expected = with_plain_types(path, feed, expected)
    try:
        outputs = list(NEWEST.run(path, feed, optimize).values())
    except RunError as error:
        return str(error)
    return "" if is_expected(outputs, expected, case) else f"gives {outputs}".replace("\n", "")


@pytest.mark.parametrize("prepare", [as_given, with_constant_inputs])
def test_backend_models_keep_their_expected_outputs(tmp_path, prepare):
    sources, results = tmp_path / "sources", tmp_path / "results"
    sources.mkdir()
    runnable = {}
    for case in backend_cases() + backend_cases("model"):
        (model, feed), path = prepare(case), sources / f"{case.name}.onnx"
        onnx.save(model, path)
        if complaint(path, feed, case, optimize=False):
            path.unlink()
        else:
            runnable[path.name] = feed, case
    report = json.loads(ortopt(sources, "-o", results, "--json").stdout)
    assert len(report["models"]) == len(runnable) > 1500

    wrong = {}
    for name, (feed, case) in runnable.items():
        for optimize in (False, True):
            text = complaint(results / name, feed, case, optimize)
            if text and not (optimize and complaint(sources / name, feed, case, optimize)):
                wrong[name] = f"optimizations {'on' if optimize else 'off'}: {text[:300]}"
    print(f"{len(runnable)} of {len(backend_cases() + backend_cases('model'))} models run")
    assert not wrong


@pytest.mark.parametrize("source", sorted(Path(DATA_DIR, "light").glob("*.onnx")), ids=lambda path: path.stem)
def test_backend_networks_keep_their_expected_outputs(tmp_path, source):
    """Nine image classifiers, whose weights are fills."""
    ortopt(source, "-o", tmp_path / "result.onnx")
    graph = onnx.load(source).graph
    [name] = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    image = np.linspace(0, 1, 3 * 224 * 224, endpoint=False, dtype=np.float32).reshape(1, 3, 224, 224)
    [got] = NEWEST.run(tmp_path / "result.onnx", {name: image}).values()
    expected = numpy_helper.to_array(onnx.load_tensor(source.with_name(f"{source.stem}_output_0.pb")))
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-7)
