"""A seed gives a model and the feeds that it accepts."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.soak.builder import Builder, Case, Feed, Value, declare, names_read
from tests.soak.mutate import mutated_block
from tests.soak.network_motifs import NETWORK_MOTIFS
from tests.soak.operator_motifs import OPERATOR_MOTIFS
from tests.soak.tensor_motifs import TENSOR_MOTIFS, binary, formula, unary


def _condition(g: Builder) -> Value:
    how = g.choose("input", "input", "constant", "size")
    if how == "size":
        condition = g.op(g.choose("Equal", "Greater"), formula(g, g.tensor(ranks=range(1, 6))), g.choose(-1, 0, 1, 2))
    else:
        condition = g.input([], np.bool_) if how == "input" else g.constant(g.choose(0, 1), np.bool_)
    return g.op("Not", condition) if g.chance(0.2) else condition


def _inner_work(g: Builder, x: Value) -> Value:
    """Something like x, to come out of a subgraph."""
    num_exported, y = len(g.exported), x
    g.pool.append(x)
    for _ in range(g.choose(0, 1, 2, 3)):
        result = g.attempt(g.choose(unary, binary, g.choose(*MOTIFS)))
        y = result if result and (result.dtype, result.rank) == (x.dtype, x.rank) else y
    del g.exported[num_exported:]
    return y


def branch(g: Builder) -> Value:
    x, condition, count = g.tensor(), _condition(g), g.choose(1, 1, 2)
    branches = {
        key: g.subgraph([], lambda: [_inner_work(g, x) for _ in range(count)]) for key in ("then_branch", "else_branch")
    }
    return g.choose(*g.multi("If", count, condition, **branches))


def loop(g: Builder) -> Value:
    initial = [g.tensor("fi") for _ in range(g.choose(1, 1, 2))]
    trips = g.constant(g.choose(0, 1, 1, 2, 3)) if g.chance(0.7) else g.op("Size", g.input([g.choose("A", "B")]))
    # The body is built on the values of the first iteration.
    index, go = (g.new_value("i", dict.fromkeys(g.feeds, np.array(start))) for start in (0, True))
    carried = [g.new_value("s", value.arrays, exact=False) for value in initial]
    scans = g.choose(0, 0, 1)

    def body() -> list[Value]:
        g.pool += carried
        results = [g.choose(unary, binary, lambda _, v: v, _inner_work)(g, value) for value in carried]
        if carried[0].rank and g.chance(0.2):
            results[0] = g.op("Concat", carried[0], initial[0], axis=0)
        g.require(
            all((new.dtype, new.rank) == (old.dtype, old.rank) for new, old in zip(results, carried, strict=True))
        )
        return [g.usually(go, g.op("Less", index, 1)), *results, *[unary(g, initial[0])] * scans]

    graph = g.subgraph([index, go, *carried], body)
    g.require(not any(node.op_type in ("Div", "Mod") for node in graph.node))  # A later divisor could be 0.
    if scans:  # Without an iteration, the runtime makes up the shape.
        g.keep_feeds(lambda feed: trips.arrays[feed] > 0)
    start = g.usually(g.constant(1, np.bool_), None, *[g.constant(0, np.bool_)] * (1 - scans))
    return g.choose(*g.multi("Loop", len(carried) + scans, trips, start, *initial, body=graph))


def scan(g: Builder) -> Value:
    x = g.tensor("f", range(1, 5))
    g.keep_feeds(lambda feed: x.arrays[feed].size)
    initial = g.op("ReduceMax", x, axes=[0], keepdims=0)
    state, row = (g.new_value("s", initial.arrays, exact=False) for _ in range(2))
    body = g.subgraph([state, row], lambda: [g.op("Tanh", g.op("Add", state, row)), _inner_work(g, row)])
    g.require(not any(node.op_type in ("Div", "Mod") for node in body.node))  # A later divisor could be 0.
    axes = g.choose(None, [g.axis(x.rank)])
    outputs = g.multi("Scan", 2, initial, x, body=body, num_scan_inputs=1, scan_output_axes=axes)
    return g.op("Add", outputs[0], g.op("ReduceMax", outputs[1], keepdims=0)) if g.chance(0.3) else g.choose(*outputs)


def call(g: Builder) -> Value:
    x = g.tensor("f")
    name = f"Function{len(g.values)}"
    leaky = helper.make_node("LeakyRelu", ["p"], ["r"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    nodes = [leaky, helper.make_node(g.choose("Add", "Mul", "Sub"), ["r", "q"], ["s"])]
    opsets = [helper.make_opsetid("", g.opset)]
    g.functions.append(helper.make_function("local", name, ["p", "q"], ["s"], nodes, opsets, ["slope"]))
    for slope in g.random.sample([None, 0.5, 2.0], 2):
        x = g.add(helper.make_node(name, [x.name, unary(g, x).name], [], domain="local", slope=slope))[0]
    return x


MOTIFS: tuple[Callable[[Builder], Value], ...] = (
    *[*TENSOR_MOTIFS, *NETWORK_MOTIFS, *OPERATOR_MOTIFS],
    *[branch, branch, loop, scan, call],
)


def prune(model: onnx.ModelProto) -> None:
    """Drops what no output needs."""
    graph, needed, kept = model.graph, {value.name for value in model.graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(names_read(node))
            kept.append(node)
    called = "".join(onnx.printer.to_text(node) for node in kept) if model.functions else ""
    for field, items in (
        (model.functions, [function for function in model.functions if f"local.{function.name} " in called]),
        (graph.node, kept[::-1]),
        (graph.value_info, [value for value in graph.value_info if value.name in needed]),
        (graph.input, [value for value in graph.input if value.name in needed]),
        (graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed]),
    ):
        del field[:]
        field.extend(items)


def feeds_for(model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
    return [{value.name: feed[value.name] for value in model.graph.input if value.name in feed} for feed in feeds]


def _fix_sizes(g: Builder, model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
    """Gives the inputs the sizes of one feed, and makes constants of none, some or all."""
    feed, share = dict(g.choose(feeds[0], *feeds)), g.choose(0, 0.5, 1, 1)
    del model.graph.input[:]
    for name, array in list(feed.items()):
        if g.chance(share):
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
        else:
            model.graph.input.append(declare(name, array, array.shape))
    return [feed]


def _give_default(g: Builder, model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
    """Gives an input the first feed's value as its default."""
    name = g.choose(*feeds[0])
    model.graph.initializer.append(numpy_helper.from_array(feeds[0][name], name))
    return [{key: array for key, array in feeds[0].items() if key != name}, *feeds[1:]]


def generate(seed: int) -> Case:
    g = Builder(seed)
    if g.chance(0.04):
        return mutated_block(g.random)
    results: list[Value] = []
    wanted = g.choose(1, 2, 3, 4, 6, 8)
    while len(results) < wanted:
        if result := g.attempt(g.choose(*MOTIFS)):
            results.append(result)
            g.pool.append(result)
    read = {name for node in g.nodes for name in names_read(node)}
    computed = {name for node in g.nodes for name in node.output}
    outputs = [value for value in results if value.name not in read or value is results[-1]]
    outputs += g.exported + [value for value in g.pool if value.name in computed and g.chance(0.03)]
    model, feeds = g.finish(outputs)
    prune(model)
    feeds = feeds_for(model, feeds)
    if model.graph.input and g.chance(0.2):
        feeds = g.choose(_fix_sizes, _fix_sizes, _fix_sizes, _give_default)(g, model, feeds)
    return model, feeds
