"""Edits, passes written in Python, and stale handles."""

import contextlib
import gc
import random

import numpy as np
import onnx
import pytest

import ortopt
from harness import GPT2_TINY, NEWEST, assert_same_outputs, normal, save_model

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
CHAIN = HEADER + "g (float[N, 4] x) => (float[N, 3] y) { a = Identity(x) b = MatMul(a, w) y = Relu(b) }"
BRANCHES = (
    HEADER
    + """g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] p) { p = Neg(x) }, else_branch = e () => (float[2] q) { q = Abs(x) }>
    }"""
)


@pytest.fixture
def chain(tmp_path):
    return save_model(tmp_path, CHAIN, {"w": normal(4, 3)})


def test_reading_a_graph(chain):
    model = ortopt.load(chain)
    identity, matmul, relu = model.graph.nodes()
    b = model.graph.find("b")
    assert (model.opset(), model.ir_version, model.inspect()["parameters"]) == (17, 8, 12)
    assert (b.dtype, b.shape, b.producer, b.readers, b.constant) == ("float", ["N", 3], matmul, [relu], None)
    assert model.graph.nodes("MatMul") == [matmul] and len({matmul, b.producer, identity}) == 2
    assert model.graph.outputs == {"y": relu.outputs[0]}
    assert "Relu" in model.to_text() and "float[N, 3]" in repr(b)


def test_an_edit_keeps_the_values_that_an_array_had(chain):
    model, array = ortopt.load(chain), np.ones((4, 3), np.float32)
    model.graph.find("w").set_weight(array)
    added = model.graph.add_weight("v", array)
    node = model.graph.add_node("Constant", [], {"value": array})
    array[:] = 2
    assert all((kept == 1).all() for kept in (model.weights["w"], added.weight, node.attribute("value")))


def test_edits_compute_what_they_say(chain, tmp_path):
    model = ortopt.load(chain)
    graph = model.graph
    x, (relu,) = graph.inputs[0], graph.nodes("Relu")
    leaky = graph.add_node("LeakyRelu", relu.inputs, {"alpha": 2}).outputs[0]
    relu.outputs[0].replace_uses(leaky)
    relu.remove()
    x.replace_uses(graph.add_node("Abs", graph.add_node("Sin", [x]).outputs).outputs[0])
    graph.find("w").set_weight(normal(4, 3, seed=1))
    assert leaky.producer.attributes == {"alpha": 2.0}
    model.save(tmp_path / "edited.onnx")

    text = (
        "g (float[N, 4] x) => (float[N, 3] y) { s = Sin(x) a = Abs(s) b = MatMul(a, w) y = LeakyRelu<alpha = 2.0>(b) }"
    )
    want = save_model(tmp_path, HEADER + text, {"w": normal(4, 3, seed=1)}, "want.onnx")
    assert_same_outputs(want, tmp_path / "edited.onnx", runtimes=[NEWEST])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.nodes()[1].remove(), "read by Relu"),
        (lambda g: g.nodes()[0].set_input(0, g.find("b")), "computed later"),
        (lambda g: g.nodes()[0].set_input(10**9, None), "no input"),
        (lambda g: g.nodes()[0].set_attribute("axis", 1), "no attribute 'axis'"),
        (lambda g: g.add_node("Rleu", g.inputs), "no operator 'Rleu'"),
        (lambda g: g.add_node("Relu", g.inputs, outputs=-1), "outputs"),
        (lambda g: g.add_node("Add", [g.find("x"), g.find("b")]), "Add"),
        (lambda g: g.add_node("Add", [g.find("x"), None]), "Add"),
        (lambda g: g.add_node("Concat", [None], {"axis": 0}), "Concat"),
        (lambda g: g.add_node("Softmax", g.inputs, {"axis": "last"}), "another type"),
        (lambda g: g.add_node("Softmax", g.inputs, {"axis": {}}), "must be a number"),
        (lambda g: g.add_node("Relu", ortopt.load(GPT2_TINY).graph.inputs[:1]), "another model"),
        (lambda g: g.find("b").set_weight(np.ones(3)), "not an initializer"),
        (lambda g: g.add_weight("z", np.array([None])), "object"),
    ],
)
def test_a_refused_edit_changes_nothing(chain, edit, message):
    model = ortopt.load(chain)
    with pytest.raises(ortopt.EditError, match=message):
        edit(model.graph)
    got, want = (
        [(node.op_type, node.input, node.output, node.attribute) for node in proto.graph.node]
        for proto in (model.to_proto(), onnx.load(chain))
    )
    assert got == want


def test_broken_edits_are_not_saved_until_mended(chain, tmp_path):
    model = ortopt.load(chain)
    model.graph.find("w").set_weight(normal(5, 3))
    for use in (model.validate, model.run, model.to_bytes, lambda: model.save(tmp_path / "out.onnx")):
        with pytest.raises(ortopt.EditError, match="MatMul"):
            use()
    assert not (tmp_path / "out.onnx").exists()
    model.graph.find("w").set_weight(normal(4, 3))
    assert model.run()["defects"] == []


def test_subgraphs():
    model = ortopt.load(onnx.parser.parse_model(BRANCHES))
    (branch,), (neg,) = model.graph.nodes(), model.graph.nodes("Neg", recursive=True)
    inner, p = neg.graph, neg.outputs[0]
    assert branch.attributes["then_branch"] == inner
    for edit in (lambda: model.add_output(p), lambda: branch.set_attribute("then_branch", None)):
        with pytest.raises(ortopt.EditError):
            edit()
    weight = inner.add_weight("k", np.float32(2))
    p.replace_uses(inner.add_node("Mul", [p, weight]).outputs[0])
    onnx.checker.check_model(model.to_proto(), full_check=True)

    branch.outputs[0].replace_uses(model.graph.inputs[0])
    branch.remove()
    assert inner.stale and neg.stale and p.stale and weight.stale


def test_handles_keep_their_model_alive_and_go_stale(chain):
    model = ortopt.load(chain)
    identity, matmul, _ = model.graph.nodes()
    a = identity.outputs[0]
    model.run()
    del model
    gc.collect()
    assert matmul.op == "MatMul" and repr(identity) == "<stale>"
    for use in (lambda: identity.inputs, identity.remove, lambda: a.shape, lambda: matmul.set_input(0, a)):
        with pytest.raises(ortopt.StaleError):
            use()


def test_a_python_pass_joins_a_pipeline(chain):
    kept = []

    def drop_relu(model):
        (relu,) = model.graph.nodes("Relu")
        relu.outputs[0].replace_uses(relu.inputs[0])
        relu.remove()
        kept.extend([model, model.graph.inputs[0]])
        return "dropped one"

    report = ortopt.load(chain).run([drop_relu, "simplify"])
    assert report["after"]["operators"] == {"MatMul": 1}
    assert [report["passes"][0][key] for key in ("pass", "changed", "notes")] == ["drop_relu", True, ["dropped one"]]
    for use in (lambda: kept[0].graph, lambda: kept[1].name):
        with pytest.raises(ortopt.StaleError, match="ended"):
            use()


def misshape(model):
    model.graph.find("w").set_weight(normal(5, 3))


def negate(model):
    model.graph.find("w").set_weight(-model.weights["w"])


def divide(model):
    return 1 / 0


@pytest.mark.parametrize(
    ("function", "error", "message", "cause"),
    [
        (misshape, ortopt.PassError, "'misshape' broke the graph: MatMul", type(None)),
        (negate, ortopt.VerificationError, "diverges is 'negate'", type(None)),
        (divide, ortopt.PassError, "divide: it raised ZeroDivisionError", ZeroDivisionError),
        (lambda model: model.run(), ortopt.PassError, "a pass cannot run", ortopt.EditError),
    ],
)
def test_a_faulty_pass_is_named_and_nothing_is_written(chain, tmp_path, function, error, message, cause):
    with pytest.raises(error, match=message) as caught:
        ortopt.optimize(chain, tmp_path / "out.onnx", pipeline=["simplify", function], verify=True)
    assert isinstance(caught.value.__cause__, cause)
    assert not (tmp_path / "out.onnx").exists()


def test_a_model_is_unusable_after_a_failed_pipeline(chain):
    model = ortopt.load(chain)
    with pytest.raises(ortopt.PassError, match="busy"):
        model.run([lambda lent: model.to_bytes()])
    with pytest.raises(ortopt.StaleError, match="Load it again"):
        model.to_bytes()


def test_names_that_are_not_utf8(chain):
    model = ortopt.load(chain.read_bytes().replace(b"\x01b", b"\x01\xff", 2))
    value = model.graph.nodes("MatMul")[0].outputs[0]
    assert value.name == "\udcff" and "xff" in repr(value).lower()


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_with_stale_handles_never_crash_or_give_a_malformed_model(chain, seed):
    pick = random.Random(seed).choice
    model = ortopt.load(onnx.parser.parse_model(BRANCHES) if seed % 2 else chain)
    nodes = model.graph.nodes(recursive=True)
    values = [value for node in nodes for value in node.inputs + node.outputs]

    def add():
        op = pick(["Add", "Neg", "Concat", "Reshape", "Split", "Transpose", "Shape", "If", "Loop", "my.Op"])
        attributes = {"axis": pick([0, -1, 9])} if op in ("Concat", "Split") else {}
        inputs = [pick([*values, None]) for _ in range(pick([0, 1, 1, 2, 2]))]
        nodes.append(pick(nodes).graph.add_node(op, inputs, attributes, outputs=pick([1, 1, 1, 2])))
        values.extend(nodes[-1].outputs)

    edits = [
        *[add] * 4,
        lambda: values.append(pick(nodes).graph.add_weight("w", pick([normal(4, 3), np.array([-1]), np.array(True)]))),
        lambda: pick(values).replace_uses(pick(values)),
        lambda: pick(nodes).set_input(pick([0, 1, 2]), pick([*values, None])),
        lambda: pick(nodes).set_attribute("axis", pick([None, 1, 0.5, [1]])),
        lambda: pick(nodes).remove(),
        lambda: model.add_output(pick(values), pick(["x", "y", "z"])),
        lambda: model.remove_output(pick(["y", "z"])),
        lambda: model.run(["simplify"]),
    ]
    for _ in range(150):
        with contextlib.suppress(ortopt.EditError, ortopt.StaleError):
            pick(edits)()
            ortopt.load(model.to_bytes())
