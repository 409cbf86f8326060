"""The limits of docs/limits.md, and graphs that are large in one way. Every run has a cap on memory and time.

The caps are many times what a run needs. They catch what is exponential, quadratic or unbounded, and time nothing.
"""

import json
import os
import resource

import onnx
import pytest
from onnx import TensorProto, helper

from harness import count_operators, ortopt, save_model

HUGE = 2**32
CONSTANTS = "float two = {2}, int64[1] one = {1}"


def set_caps():
    for limit, size in ((resource.RLIMIT_CPU, 10), (resource.RLIMIT_DATA, 2 << 30), (resource.RLIMIT_FSIZE, 1 << 28)):
        resource.setrlimit(limit, (size, size))
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))


def capped(*arguments, status=0):
    done = ortopt(*arguments, status=status, preexec_fn=set_caps, env=os.environ | {"MALLOC_ARENA_MAX": "2"})
    return done.stdout + done.stderr


def optimized(source, *arguments):
    """Returns the result's operators and what the run printed."""
    result = source.with_name("result.onnx")
    printed = capped(source, "-o", result, *arguments)
    return count_operators(result), printed


def refusal(source, *arguments):
    printed = capped(source, "-o", source.with_name("result.onnx"), *arguments, status=1)
    assert not source.with_name("result.onnx").exists()
    return printed


def text(body, inputs="float[N,4] x", outputs="y", constants=CONSTANTS, functions="", opset=18):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    return f"{header} g ({inputs}) => ({outputs}) <{constants}> {{ {body} }} {functions}"


def function(name, body, attributes=""):
    return f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {name} {attributes} (p) => (q) {{ {body} }}'


def repeat(template, count, separator=" "):
    """`$` stands for the number, and `@` for the next."""
    return separator.join(template.replace("$", str(i)).replace("@", str(i + 1)) for i in range(count))


def chain(step, count, first="Identity(x)", **parts):
    return text(f"v0 = {first} {repeat(step, count)} y = Identity(v{count})", **parts)


def wrap(content, *numbers):
    """Wraps bytes in protobuf fields, innermost first, deeper than protobuf itself would."""
    for number in numbers:
        size, header = len(content), bytearray([number << 3 | 2])
        while size >= 0x80:
            header.append(size & 0x7F | 0x80)
            size >>= 7
        content = bytes([*header, size]) + content
    return content


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (wrap(b"", *[6, 5, 1] * 5000), "subgraphs are nested more than 31 deep"),
        (wrap(b"", *[1, 4] * 5000, 2, 11), "types are nested too deep"),
    ],
    ids=["graphs", "types"],
)
def test_a_deeply_nested_model_is_refused(tmp_path, graph, words):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x0a" + wrap(graph, 7))
    assert words in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [("[" * 1_000_000, "nested more than 64 deep"), (" " * (5 << 20), "at most 4 MiB")],
    ids=["deep", "long"],
)
def test_a_pipeline_past_a_limit_is_refused(tmp_path, gpt2_tiny, pipeline, words):
    (tmp_path / "p.json").write_text(pipeline)
    assert words in refusal(gpt2_tiny, "--pipeline", tmp_path / "p.json")


@pytest.mark.parametrize("dims", [[HUGE, HUGE], [0, HUGE, HUGE], [2**62], [-1, -1]])
def test_a_tensor_whose_size_overflows_is_refused(tmp_path, dims):
    graph = helper.make_graph([], "g", [], [], [TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims)])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    printed = refusal(tmp_path / "m.onnx")
    assert "tensor 'w'" in printed and "negative or too large" in printed


def calls(step, depth, last, attributes=""):
    return repeat(function("F$", step, attributes), depth) + function(f"F{depth}", last, attributes)


@pytest.mark.parametrize(
    ("call", "functions", "words"),
    [
        ("", calls("t = local.F@(p) q = local.F@(t)", 60, "q = Tanh(p)"), "expand to over 1000000 nodes"),
        ("", calls("q = local.F@(p)", 5000, "q = Tanh(p)"), "calls nest over 100 deep"),
        ("", calls("q = local.F@(p)", 2, "q = local.F0(p)"), "is recursive"),
        (
            "",
            calls("c = Cast<to = 9>(p) q = If(c) <then_branch = t () => (r) { r = local.F@(p) }>", 40, "q = Tanh(p)"),
            "subgraphs would nest over 30 deep",
        ),
        (
            f'<a = "{"a" * 1_000_000}">',
            function("F0", repeat("t$ = local.Op<s: string = &a>(p)", 20_000).replace("&", "@") + " q = Neg(p)", "<a>"),
            "expand to over 512 MiB",
        ),
    ],
    ids=["nodes", "depth", "recursion", "nesting", "bytes"],
)
def test_a_call_that_would_expand_too_far_stays(tmp_path, call, functions, words):
    source = save_model(tmp_path, text(f"y = local.F0{call}(x)", functions=functions))
    operators, printed = optimized(source, "--passes", "simplify", "--explain")
    assert words in printed
    assert operators["F0"] > 0


FILL = "f = ConstantOfShape<value = float[1] {1}>(square)"


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = Expand(two, square)", "Expand"),
        ("y = Expand(two, overflowing)", "Expand"),
        ("y = Tile(one, long)", "Tile"),
        ("y = Range(zero, many, step)", "Range"),
        ("r = Range(zero, many, step) y = ReduceSum(r)", "ReduceSum"),
        (f"{FILL} m = MatMul(f, f) y = ReduceMax(m)", "MatMul"),
        (f"{FILL} y = NonZero(f)", "NonZero"),
        ("y = Loop(many, , two) <body = b (i, c, s) => (c, t) { t = Tanh(s) }>", "Loop"),
    ],
)
def test_what_costs_too_much_to_fold_stays(tmp_path, body, kept):
    constants = f"""{CONSTANTS}, int64[2] square = {{1000000, 1000000}}, int64[2] overflowing = {{{HUGE}, {HUGE}}},
        int64[1] long = {{{2**40}}}, int64 zero = {{0}}, int64 step = {{1}}, int64 many = {{{2**40}}}"""
    assert kept in optimized(save_model(tmp_path, text(body, constants=constants)))[0]


@pytest.mark.parametrize(
    ("step", "first", "kept"),
    [
        ("t$ = Mul(v$, v$) v@ = Add(t$, one)", "Shape(x)", "Mul"),
        ("v@ = Concat<axis = 0>(v$, v$)", "Identity(x)", "Concat"),
        ("v@ = Concat<axis = 0>(v$, v$)", "Identity(one)", "Concat"),
        ("v@ = Unsqueeze(v$, one)", "Identity(x)", "Unsqueeze"),
    ],
    ids=["degree", "coefficient", "constant", "rank"],
)
def test_an_expression_that_grows_too_large_is_left_alone(tmp_path, step, first, kept):
    assert optimized(save_model(tmp_path, chain(step, 5000, first)))[0][kept] > 4900


RMS_NORM = "s = Mul(x, x) m = ReduceMean(s, one) a = Add(m, two) r = Sqrt(a) y = Div(x, r)"
ATTENTION = 'v = Neg("") s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)'
SCAN = f"y = Scan(x) <num_scan_inputs = {-(2**63) + 1}, body = b (float s) => (t) {{ t = Neg(s) }}>"


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (text(RMS_NORM, f"float[N,{HUGE}] x"), "ReduceMean"),
        (text("y = LayerNormalization(x, s)", f"float[N,{HUGE}] x, float[{HUGE}] s", opset=17), "LayerNormalization"),
        (text("y = Size(x)", f"float[{HUGE},{HUGE}] x"), "Size"),
        (text('y = Softmax<axis = "1">(x)'), "Softmax"),
        (text("y = SplitToSequence(x, zero)", constants="int64 zero = {0}"), "SplitToSequence"),
        (text(SCAN), "Scan"),
        (text(ATTENTION, "float[B,2,S,4] q, float[B,2,4,S] k"), "Softmax"),
        (text("t, y = Identity(x)", opset=99), "Identity"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_node_with_absurd_operands_passes_through(tmp_path, model, kept):
    assert kept in optimized(save_model(tmp_path, model))[0]


def test_a_fused_operator_is_spelled_out_from_an_opset_too_old_to_know(tmp_path):
    body = "y = com.microsoft.SkipLayerNormalization(x, x, s)"
    source = save_model(tmp_path, text(body, "float[1,2,4] x, float[4] s", opset=1))
    assert "SkipLayerNormalization" not in optimized(source, "--target", "onnx")[0]


MANY = 100_000
IF = "v@ = If(c) <then_branch = t () => (a$) { a$ = Tanh(v$) }, else_branch = e () => (b$) { b$ = Mul(v$, x) }>"


def fan(step, outputs="y", tail=""):
    return text(repeat(step, MANY) + tail, outputs=outputs, constants=repeat("float k$ = {@.5}", MANY, ","))


LARGE = {
    "elementwise": (lambda: chain("v@ = Add(v$, x)", MANY), {"Add": MANY}),
    "moves": (lambda: chain("t$ = Transpose(v$) v@ = Identity(t$)", MANY // 2 + 1), {"Transpose": 1}),
    "constants": (lambda: chain("v@ = Add(v$, two)", MANY, "Neg(two)"), {}),
    "sizes": (lambda: chain("v@ = Add(v$, one)", MANY, "Shape(x)"), {"Shape": 1, "Add": 1}),
    "branches": (
        lambda: chain(IF, MANY // 5, inputs="float[N,4] x, bool c"),
        dict.fromkeys(["If", "Tanh", "Mul"], MANY // 5),
    ),
    "functions": (
        lambda: chain("v@ = local.F$(v$)", MANY, functions=repeat(function("F$", "q = Tanh(p)"), MANY)),
        {"Tanh": MANY},
    ),
    "operands": (
        lambda: fan("v$ = Mul(x, k$)", tail=f" y = Concat<axis = 0>({repeat('v$', MANY, ',')})"),
        {"Mul": MANY, "Concat": 1},
    ),
    "outputs": (lambda: fan("v$ = Mul(x, k$)", repeat("v$", MANY, ",")), {"Mul": MANY}),
}


@pytest.mark.parametrize("shape", LARGE)
def test_a_large_graph_needs_no_recursion_and_no_quadratic_time(tmp_path, shape):
    make, expected = LARGE[shape]
    operators = optimized(save_model(tmp_path, make()))[0]
    assert {name: operators[name] for name in expected} == expected
    assert operators.total() <= sum(expected.values()) + 2


def test_the_other_commands_take_a_large_graph(tmp_path):
    source = save_model(tmp_path, LARGE["elementwise"][0]())
    capped("check", source)
    assert json.loads(capped("inspect", source, "--json"))["nodes"] == MANY + 2
    capped("diff", source, source)
    assert optimized(source, "--pipeline", "fp16")[0] == {"Add": MANY, "Cast": 2}
