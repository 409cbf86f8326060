"""check, verify, inspect, diff and extract, against ONNX Runtime."""

import json
import shlex

import numpy as np
import onnx
import pytest
from test_cli import ENDLESS

from harness import NEWEST, OLDEST, RunError, normal, optimize, ortopt, save_model


def text(graph, ir=8, opset=17):
    return f'<ir_version: {ir}, opset_import: ["" : {opset}, "com.microsoft" : 1]> g {graph}'


def as_json(*arguments, status=0):
    return json.loads(ortopt(*arguments, "--json", status=status).stdout)


def loads(runtime, model):
    try:
        runtime.run_all(model, [])
    except RunError:
        return False
    return True


RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
MISTYPED_BRANCH = """(bool c, float[2] a, float16[2] b) => (float[2] y) {
    [choice] y = If<then_branch = t () => (float[2] r) { [sum] r = Add(a, b) },
                    else_branch = e () => (float[2] s) { s = Neg(a) }>(c) }"""

# Each has whether `check` must offer a command.
CHECKED = {
    "sound": (text(RELU), False),
    "new IR": (text(RELU, ir=10), True),
    "new opset": (text(RELU, ir=9, opset=21), True),
    "unknown IR": (text(RELU, ir=99), None),
    "mixed types": (text(MISTYPED_BRANCH), True),
    "no kernel": (text("(double[2] x) => (double[2] y) { y = com.microsoft.Gelu(x) }"), None),
    "Swish": (text(RELU.replace("Relu", "Swish"), ir=11, opset=25), None),
    "SwiGLU": (text("(float[2] x) => (float[2] y) { y = SwiGLU(x, x) }", ir=13, opset=28), None),
    "shape conflict": (text("(float[2,3] a, float[4,5] b) => (float[2,5] y) { y = MatMul(a, b) }"), False),
    "dangling name": (text("(float[2] x) => (float[2] y) { y = Add(x, nothing) }"), False),
    "duplicate name": (text("(float[2] x) => (float[2] y) { y = Relu(x) y = Neg(x) }"), False),
    "cycle": (text("(float[2] x) => (float[2] y) { a = Add(x, y) y = Neg(a) }"), False),
}


@pytest.mark.parametrize("case", CHECKED)
@pytest.mark.parametrize(("runtime", "target"), [(OLDEST, "ort-1.16"), (NEWEST, "ort")], ids=["1.16", "newest"])
def test_check_agrees_with_the_runtime_and_its_command_mends(tmp_path, case, runtime, target):
    source, mendable = save_model(tmp_path, CHECKED[case][0], name="it's mine.onnx"), CHECKED[case][1]
    sound = loads(runtime, source)
    result = as_json("check", source, "--target", target, "--provider", "cpu", status=0 if sound else 1)
    assert result["loads"] == sound
    commands = {problem["command"] for problem in result["problems"]} - {None}
    assert sound or mendable in (None, bool(commands))
    for command in commands:
        ortopt(*shlex.split(command)[1:])
        assert loads(runtime, tmp_path / "it's mine.fixed.onnx")


def test_check_lists_all_problems_with_their_paths(tmp_path):
    model = onnx.load(save_model(tmp_path, text(MISTYPED_BRANCH, ir=10), {"w": normal(512)}))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="gone.bin")
    (tmp_path / "gone.bin").unlink()
    report = ortopt("check", tmp_path / "m.onnx", "--target", "ort-1.16", status=1).stdout
    for words in ("3 problems", "gone.bin", "IR version is 10", "Add node 'sum' in If node 'choice'"):
        assert words in report


def test_check_names_the_release_that_it_judged_by(tmp_path):
    source = save_model(tmp_path, text(RELU))
    assert as_json("check", source) == as_json("check", source, "--target", "ort")


def test_check_names_the_file_once(tmp_path):
    source = save_model(tmp_path, CHECKED["dangling name"][0])
    assert ortopt("check", source, status=1).stdout.count(source.name) == 1


def test_verify_generates_several_sizes_for_a_decoder_with_a_cache(gpt2_tiny):
    result = as_json("verify", gpt2_tiny, optimize(gpt2_tiny))
    assert result["verdict"] == "passed"
    assert len(result["inputs"]) == 5
    assert len(result["outputs"]) == 5
    assert all(output["largest_error"] < 1e-4 for output in result["outputs"])


BRANCHES = """(bool[1] use_cache, float[N] x) => (float[N] y) {
    y = If<then_branch = t () => (float[N] r) { r = Sin(x) },
           else_branch = e () => (float[N] s) { s = Cos(x) }>(use_cache) }"""
LOOKUP = """(int64[B,S] ids) => (float[B,S] y) <float[6] table = {1, 2, 3, 4, 5, 6}> { y = Gather(table, ids) }"""
MASKED = """(int64[B,S] attention_mask) => (int64[B,S] y) { y = Identity(attention_mask) }"""
SIZED = """(float[B,C,T] x) => (float[B,13] y) <float[13] zeros = {0,0,0,0,0,0,0,0,0,0,0,0,0}> {
    m = ReduceMean<axes = [2], keepdims = 0>(x) y = Sub(m, zeros) }"""
SEQUENCE = "(float[N] x) => (seq(float[N]) y) { n = Neg(x) y = SequenceConstruct(x, n) }"
OPTIONAL = "(float[2] x) => (optional(float[2]) y) { y = Optional<type: type_proto = float[2]>() }"
STRINGS = "(int64[N] x) => (string[N] y) { n = Neg(x) y = Cast<to = 8>(n) }"


@pytest.mark.parametrize(
    ("graph", "old", "new"),
    [
        (BRANCHES, "Sin", "Tanh"),
        (BRANCHES, "Cos", "Tanh"),
        (LOOKUP, "6}", "7}"),
        (MASKED, "y = Identity(attention_mask)", "y = Pow(attention_mask, attention_mask)"),
        (SIZED, "ReduceMean", "ReduceMax"),
        (SEQUENCE, "Neg", "Abs"),
        (SEQUENCE, "(x, n)", "(x, n, n)"),
        (OPTIONAL, "()", "(x)"),
        (STRINGS, "Neg", "Abs"),
    ],
    ids=["then", "else", "last token", "padding", "forced size", "sequence", "longer sequence", "optional", "strings"],
)
def test_generated_inputs_find_a_difference(tmp_path, graph, old, new):
    source = save_model(tmp_path, text(graph))
    assert "Verified" in ortopt("verify", source, source).stdout
    other = save_model(tmp_path, text(graph.replace(old, new)), name="other.onnx")
    assert "Mismatch" in ortopt("verify", source, other, status=1).stdout


@pytest.mark.parametrize("form", ["npz", "compressed", "fortran", "test folder"])
def test_verify_reads_inputs_from_files(tmp_path, form):
    graph = "(float[2,3] x) => (float[2,3] y) <float[2,3] w = {0, 1, 0, 0, 0, 0}> { y = Mul(x, w) }"
    source = save_model(tmp_path, text(graph))
    other = save_model(tmp_path, text(graph.replace("1, 0", "0, 0")), name="other.onnx")
    x = np.array([[1, 20, 3], [4, 5, 6]], np.float32)
    (tmp_path / "feeds" / "test_data_set_0").mkdir(parents=True)
    if form == "test folder":
        onnx.save_tensor(onnx.numpy_helper.from_array(x), tmp_path / "feeds" / "test_data_set_0" / "input_0.pb")
    else:
        save = np.savez_compressed if form == "compressed" else np.savez
        save(tmp_path / "feeds" / "a.npz", x=np.asfortranarray(x) if form == "fortran" else x)
    result = as_json("verify", source, other, "--inputs", tmp_path / "feeds", status=1)
    assert result["outputs"][0]["largest_error"] == 20
    assert "numpy.savez" in ortopt("verify", source, other, "--inputs", source, status=1).stderr


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (MISTYPED_BRANCH, "does not load"),
        ("(float[2] x) => (float y) <int64 i = {5}> { j = Neg(i) y = Gather(x, j) }", "does not run"),
        ("(float[2] x) => (float[2] y) { z = Sub(x, x) y = Div(z, z) }", "all NaN"),
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "cannot generate"),
    ],
    ids=["load", "run", "nan", "sequence"],
)
def test_a_source_that_cannot_run_is_not_verified(tmp_path, graph, words):
    source = save_model(tmp_path, text(graph))
    result = as_json("verify", source, source, status=1)
    assert result["verdict"] == "not verified"
    assert words in result["reason"]
    done = ortopt(source, "-o", tmp_path / "out.onnx", "--verify")
    assert "NOT VERIFIED" in done.stdout
    assert words in done.stderr


def test_a_random_output_does_not_excuse_a_wrong_one(tmp_path):
    graph = "(float[8] x) => (float[8] noise, float[8] y) { noise = RandomNormalLike(x) y = Sin(x) }"
    source = save_model(tmp_path, text(graph))
    other = save_model(tmp_path, text(graph.replace("Sin", "Cos")), name="other.onnx")
    assert as_json("verify", source, source, status=1)["verdict"] == "not verified"
    result = as_json("verify", source, other, status=1)
    assert result["verdict"] == "mismatch"
    assert "output 'y'" in result["reason"]


def test_a_runtime_that_never_answers_is_stopped(tmp_path):
    source = save_model(tmp_path, ENDLESS)
    assert "no answer in 1 s" in as_json("verify", source, source, "--timeout", 1, status=1)["reason"]


def test_inspect_finds_the_architecture_before_and_after_fusing(gpt2_tiny):
    for model in (gpt2_tiny, optimize(gpt2_tiny)):
        found = as_json("inspect", model)
        assert (found["layers"], len(found["cache"]), found["cache_heads"]) == (2, 4, 4)
        assert [(group["count"], group["heads"], group["head_size"]) for group in found["attention"]] == [(2, 4, 12)]
        assert found["outputs"][0]["type"] == "float[batch_size, sequence_length, 100]"


def test_diff_reads_large_weights_only_on_request(tmp_path):
    graph = text("(float[512] x) => (float[512] y) { y = Add(x, w) }")
    a, b = (save_model(tmp_path, graph, {"w": normal(512, seed=seed)}, f"{seed}.onnx") for seed in (0, 1))
    assert as_json("diff", a, b) == {"changes": [], "unread_tensors": 1}
    assert [change["item"] for change in as_json("diff", a, b, "--weights")["changes"]] == ["w"]
    assert ortopt("diff", a, a, "--weights").stdout == "No differences.\n"


def test_diff_sees_the_order_of_ports_and_the_values_of_sparse_tensors(tmp_path):
    def save(name, inputs, value):
        model = onnx.parser.parse_model(text(f"({inputs}) => (float[2] y) {{ y = Sum(a, b, w) }}"))
        values, indices = onnx.numpy_helper.from_array(np.float32([value]), "w"), np.int64([1])
        sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2])
        model.graph.sparse_initializer.append(sparse)
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    a, b = save("a.onnx", "float[2] a, float[2] b", 1), save("b.onnx", "float[2] b, float[2] a", 2)
    assert as_json("diff", a, a)["changes"] == []
    changes = {change["item"]: change["after"] for change in as_json("diff", a, b)["changes"]}
    assert changes == {"(order)": "b, a", "w": "sparse [2] of float[1], other values"}


def test_the_two_halves_of_a_cut_compute_the_whole(tmp_path):
    graph = "(float[N,16] x) => (float[N,16] y) { a = MatMul(x, v) middle = Relu(a) y = MatMul(middle, w) }"
    source = save_model(tmp_path, text(graph), {"v": normal(16, 16), "w": normal(16, 16, seed=1)})
    head, tail, feed = tmp_path / "head.onnx", tmp_path / "tail.onnx", {"x": normal(3, 16)}
    assert as_json("extract", source, "-o", head, "--outputs", "middle")["parameters"] == 256
    ortopt("extract", source, "-o", tail, "--inputs", "middle")
    for part in (head, tail):
        onnx.checker.check_model(part, full_check=True)
    np.testing.assert_array_equal(NEWEST.run(tail, NEWEST.run(head, feed))["y"], NEWEST.run(source, feed)["y"])
