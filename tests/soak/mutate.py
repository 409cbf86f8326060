"""Transformer blocks as exporters write them, each with a few small edits that a fusion must notice."""

import copy
import random
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models.synthetic import write_decoder
from tests.e2e.attention_blocks import MASKS, ROTATIONS, SCALES, Block
from tests.e2e.harness import GPT2_TINY, normal
from tests.soak.builder import Case, Feed, breaks_concat, declare, has_moderate_numbers, open_bytes
from tests.soak.shapes import with_all_values_as_outputs

SIBLINGS = (
    ("Add", "Sub", "Mul"),
    ("Mul", "Div"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("And", "Or", "Xor"),
    ("Cos", "Sin", "Tanh", "Sigmoid", "Erf", "Neg", "Identity"),
    ("Softmax", "LogSoftmax"),
    ("ReduceMean", "ReduceMax"),
)
# Batch, new tokens, cached tokens.
STEPS = ((2, 3, 2), (1, 1, 0), (3, 1, 4), (2, 4, 0), (4, 4, 4))


def _block(rng: random.Random) -> Case:
    block = Block(
        key_heads=rng.choice((1, 2, 4, 4)),
        cache=rng.random() < 0.6,
        scale=rng.choice(list(SCALES)),
        mask=rng.choice(list(MASKS)),
        rotation=rng.choice(list(ROTATIONS)),
        opset=rng.choice((14, 17, 17, 18, 21, 23)),
    )
    paddings = (slice(0), slice(0, 1), slice(1, 2), slice(-1, None))
    with tempfile.TemporaryDirectory() as folder:
        return onnx.load(block.save(Path(folder))), [block.feed(*step, rng.choice(paddings)) for step in STEPS]


def _tokens(rng: random.Random, batch: int, new: int, past: int) -> Feed:
    mask = np.ones((batch, past + new), np.int64)
    mask[-1, rng.randint(1, past + new) :][:1] = 0
    ids = np.random.default_rng(rng.randrange(1000)).integers(0, 50, (batch, new))
    positions = np.arange(past, past + new) + np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}


@cache
def _llama_layer() -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        return onnx.load(write_decoder(Path(folder), layers=1, hidden=16, inline=True).model)


def _llama(rng: random.Random) -> Case:
    return _llama_layer(), [_tokens(rng, batch, new, 0) for batch, new, _ in STEPS[:4]]


def _gpt2(rng: random.Random) -> Case:
    model = onnx.load(GPT2_TINY)
    caches = list(enumerate(value.name for value in model.graph.input[3:]))
    return model, [
        _tokens(rng, batch, new, past) | {name: normal(batch, 4, past, 12, seed=index) for index, name in caches}
        for batch, new, past in STEPS[:4]
    ]


def _change_operator(rng: random.Random, _: onnx.GraphProto, node: onnx.NodeProto) -> None:
    node.op_type = rng.choice([op for family in SIBLINGS if node.op_type in family for op in family] or [node.op_type])


def _swap_operands(rng: random.Random, _: onnx.GraphProto, node: onnx.NodeProto) -> None:
    node.input[-2:] = node.input[-2:][::-1]


def _change_attribute(rng: random.Random, _: onnx.GraphProto, node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name == "perm":
            rng.shuffle(attribute.ints)
        elif attribute.name in ("axis", "keepdims"):
            attribute.i += rng.choice((-1, 1))
        elif attribute.name == "axes":
            attribute.ints[0] += rng.choice((-1, 1))


def _change_constant(rng: random.Random, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    """Gives this node alone a constant that differs in one element, or in its rank."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        n.output[0]: a.t for n in graph.node for a in n.attribute if (n.op_type, a.name) == ("Constant", "value")
    }
    slot = rng.randrange(len(node.input))
    array = numpy_helper.to_array(constants[node.input[slot]]).copy() if node.input[slot] in constants else np.zeros(0)
    if not array.size:
        return
    at = rng.randrange(array.size)
    if rng.random() < 0.15:
        array = array[None]
    elif array.dtype.kind == "f":
        array.flat[at] = rng.choice((array.flat[at] * 0.9, -array.flat[at], 0, 1, -5))
    else:
        array.flat[at] = rng.choice((0, 1, -1, 2, int(array.flat[at]) // 2, int(array.flat[at]) - 1))
    node.input[slot] = f"changed{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(array, node.input[slot]))


def _rewire(rng: random.Random, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    """Reads an operand of the input's producer, or the result of an earlier node like that one."""
    slot = rng.randrange(len(node.input))
    earlier = graph.node[: list(graph.node).index(node)]
    for producer in (other for other in earlier if node.input[slot] in other.output):
        twins = [other.output[0] for other in earlier if other.op_type == producer.op_type]
        node.input[slot] = rng.choice([*producer.input, *twins[-3:]])
        return


def _insert(rng: random.Random, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    slot, name = rng.randrange(len(node.input)), f"inserted{len(graph.node)}"
    op = rng.choice(("Neg", "Abs", "Relu", "Tanh", "Not", "Dropout", "Add"))
    inserted = helper.make_node(op, [node.input[slot]] * (1 + (op == "Add")), [name])
    node.input[slot] = name
    graph.node.insert(list(graph.node).index(node), inserted)


def _export(rng: random.Random, graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    if all(value.name != node.output[0] for value in graph.output):
        graph.output.add(name=node.output[0])


Edit = Callable[[random.Random, onnx.GraphProto, onnx.NodeProto], None]
EDITS: tuple[Edit, ...] = (
    *[_change_operator, _change_constant, _rewire] * 2,
    *[_swap_operands, _change_attribute, _change_attribute, _insert, _export],
)


def _edit(rng: random.Random, graph: onnx.GraphProto) -> None:
    """Changes something, most often outside the shape arithmetic, where few edits leave a graph that runs."""
    nodes = [node for node in graph.node if node.input]
    weights = [1 if node.op_type in ("Shape", "Gather", "Unsqueeze", "Concat") else 5 for node in nodes]
    while True:
        node = rng.choices(nodes, weights)[0]
        before = node.SerializeToString(), len(graph.output)
        rng.choice(EDITS)(rng, graph, node)
        if before != (node.SerializeToString(), len(graph.output)):
            return


def _is_defined(graph: onnx.GraphProto, values: Feed) -> bool:
    for node in graph.node:
        if breaks_concat(node, [values[name] for name in node.input if name in values]):
            return False
        # An attention row whose keys are all masked may have any finite value.
        if node.op_type == "Softmax" and node.input[0] in values:
            axis = next((attribute.i for attribute in node.attribute), -1)
            if not np.all(values[node.input[0]].max(axis, initial=-np.inf) > -9000):
                return False
    return all(array.size < 100_000 and has_moderate_numbers(array) for array in values.values())


def _accepted(model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
    """The feeds for which the model has one right answer. Declares its outputs anew."""
    try:
        session = open_bytes(with_all_values_as_outputs(model))
    except Exception:
        return []
    names, accepted = [output.name for output in session.get_outputs()], []
    for feed in feeds:
        try:
            values = dict(zip(names, session.run(None, feed), strict=True))
        except Exception:
            continue
        if _is_defined(model.graph, feed | values):
            accepted.append(feed)
            for output in model.graph.output:
                output.CopyFrom(declare(output.name, values[output.name], [None] * values[output.name].ndim))
    return accepted


def mutated_block(rng: random.Random) -> Case:
    original, feeds = rng.choices((_block, _llama, _gpt2), (16, 3, 1))[0](rng)
    while True:
        model = copy.deepcopy(original)
        del model.graph.value_info[:]
        for _ in range(rng.choice((1, 1, 1, 2, 3))):
            _edit(rng, model.graph)
        if accepted := _accepted(model, feeds):
            return model, accepted
        if rng.random() < 0.1:  # The block itself may be at fault.
            return mutated_block(rng)
