"""Builds a valid graph by running each node on ONNX Runtime as it is added, for several sizes of the inputs at once."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

Feed = dict[str, Any]
Case = tuple[onnx.ModelProto, list[Feed]]

CONTRIB = "com.microsoft"
SYMBOLS = ("A", "B", "C")
FLOATS = (np.float32,) * 8 + (np.float16, np.float64)
INTEGERS = (np.int64,) * 4 + (np.int32, np.int32, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64)
MAX_ELEMENTS = 20_000
MAX_MAGNITUDE = 300
# These round nothing, so a comparison or a Floor of their result cannot flip when a rewrite rounds differently.
EXACT_OPERATORS = set(
    """Abs Ceil Clip Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Floor Gather
    GatherElements Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape Round ScatterND SequenceAt
    SequenceConstruct SequenceErase SequenceInsert Sign Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose
    Trilu Unsqueeze Where""".split()  # noqa: SIM905
)


class RejectedError(Exception):
    """What a motif tried is not valid here. The builder takes back its nodes."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: dict[int, Any]  # By feed. A sequence is a list.
    exact: bool = True

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """In the first feed, in which the symbols have different sizes, all above 1."""
        return self.arrays[0].shape

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    def is_fixed(self, axis: int) -> bool:
        return all(array.shape[axis : axis + 1 or None] == (self.shape[axis],) for array in self.arrays.values())


def open_bytes(model: onnx.ModelProto, optimize: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def is_tame(array: np.ndarray) -> bool:
    return array.size <= MAX_ELEMENTS and array.ndim <= 6 and has_moderate_numbers(array)


def has_moderate_numbers(array: np.ndarray) -> bool:
    """Masks are allowed their huge negative ones."""
    if array.dtype.kind != "f" or not array.size or abs(array).max() <= MAX_MAGNITUDE:
        return True
    return bool(np.all((np.abs(array) <= MAX_MAGNITUDE) | (array < -9000)))


def breaks_concat(node: onnx.NodeProto, operands: Sequence[Any]) -> bool:
    """The runtime lets an empty operand have any shape, which ONNX does not."""
    if node.op_type not in ("Concat", "ConcatFromSequence") or not operands:
        return False
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    shapes = [part.shape for part in (operands if node.op_type == "Concat" else operands[0])]
    free = None if attributes.get("new_axis") else attributes["axis"] % max(len(shapes[0]), 1)
    return len({tuple(n for axis, n in enumerate(shape) if axis != free) for shape in shapes}) > 1


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in graph.input} | {name for inner in graph.node for name in inner.output}
        names += [name for inner in graph.node for name in names_read(inner) if name not in own]
    return names


def declare(name: str, example: Any, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    if isinstance(example, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(example[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)


@cache
def _signature(op_type: str, opset: int) -> tuple[list[str], set[str]]:
    """The names of the inputs and of the attributes."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError as error:
        raise RejectedError from error
    return [parameter.name for parameter in schema.inputs], set(schema.attributes)


class Builder:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        self.opset = self.choose(11, 12, 13, 13, 14, 14, 15, 16, 17, 17, 17, 18, 18, 19, 20, 21, 22, 23, 24, 25)
        self.ir_version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", self.opset)]))
        self.float = self.choose(*FLOATS)
        sizes = [self.random.sample((2, 3, 4, 5), 3), [1, 1, 1]]
        sizes += [[self.choose(*choices) for _ in SYMBOLS] for choices in ((1, 2, 6), (3, 4, 7), (0, 2, 3), (0, 0, 1))]
        self.sizes = [dict(zip(SYMBOLS, row, strict=True)) for row in sizes]
        self.feeds = list(range(len(sizes)))  # Those that the graph accepts.
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.pool: list[Value] = []  # The tensors that motifs may read.
        self.exported: list[Value] = []  # Values that must be outputs.
        self.values: dict[str, Value] = {}
        self.hidden: list[onnx.ValueInfoProto] = []  # Values of types that numpy lacks.
        self.domains: dict[str, int] = {}  # Those imported beside the standard and the local one.

    def choose(self, *options: Any) -> Any:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def usually(self, usual: Any, *near_misses: Any) -> Any:
        return usual if self.chance(0.88) else self.choose(*near_misses)

    def axis(self, rank: int) -> int:
        self.require(rank > 0)
        return self.random.randrange(-rank, rank)

    def axes(self, rank: int) -> list[int]:
        self.require(rank > 0)
        chosen = self.random.sample(range(rank), self.random.randint(1, min(rank, 2)))
        return [axis - self.choose(0, rank) for axis in chosen]

    def require(self, condition: object) -> None:
        if not condition:
            raise RejectedError

    def keep_feeds(self, keep: Callable[[int], object]) -> None:
        self.require(keep(0))
        self.feeds = [feed for feed in self.feeds if feed == 0 or keep(feed)]
        self.require(len(self.feeds) >= 3)

    def new_value(self, prefix: str, arrays: dict[int, Any], exact: bool = True) -> Value:
        value = Value(f"{prefix}{len(self.values)}", arrays, exact)
        self.values[value.name] = value
        return value

    def hidden_value(self, dtype: int) -> str:
        self.hidden.append(helper.make_tensor_value_info(f"h{len(self.hidden)}", dtype, None))
        return self.hidden[-1].name

    def numbers(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        kind = np.dtype(dtype).kind
        if kind == "f":
            return np.asarray(self.numpy.integers(-48, 49, shape) / 16).astype(dtype)
        return np.asarray(self.numpy.integers(-5 if kind == "i" else 0, 2 if kind == "b" else 6, shape)).astype(dtype)

    def input(self, shape: Sequence[int | str], dtype: Any = None) -> Value:
        arrays = {
            feed: self.numbers([sizes[size] if isinstance(size, str) else size for size in shape], dtype or self.float)
            for feed, sizes in enumerate(self.sizes)
        }
        value = self.new_value("x", arrays)
        declared = [self.usually(size, None, "?") if isinstance(size, str) else size for size in shape]
        self.inputs.append(declare(value.name, arrays[0], declared if self.chance(0.3) else shape))
        self.pool.append(value)
        return value

    def constant(self, content: Any, dtype: Any = np.int64) -> Value:
        array = np.asarray(content).astype(dtype)
        value = self.new_value("c", dict.fromkeys(range(len(self.sizes)), array))
        if self.chance(0.25):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=numpy_helper.from_array(array)))
        else:
            self.initializers.append(numpy_helper.from_array(array, value.name))
        return value

    def weight(self, shape: Sequence[int], dtype: Any, scale: float = 0.25) -> Value:
        numbers = self.numbers(shape, dtype)
        return self.constant(numbers * scale if numbers.dtype.kind == "f" else numbers, dtype)

    def tensor(self, kinds: str = "fiub", ranks: Sequence[int] = range(6), exact: bool = False) -> Value:
        """A value of one of numpy's kinds: most often the newest that fits, and sometimes a new input."""
        fitting = [v for v in self.pool if v.dtype.kind in kinds and v.rank in ranks and (v.exact or not exact)]
        if fitting and self.chance(0.93):
            return fitting[-1] if self.chance(0.7) else self.choose(*fitting)
        dtypes = [self.float] * 25 + [*INTEGERS, np.bool_, np.bool_]
        rank = self.choose(*[rank for rank in (0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5) if rank in ranks])
        shape: list[Any] = [self.choose(*SYMBOLS, *SYMBOLS[:2], 1, 1, 2, 3, 4, 6) for _ in range(rank)]
        if rank > 1 and self.chance(0.6):
            shape[self.choose(1, -1, -1)] = self.choose(2, 4, 6)
        return self.input(shape, self.choose(*[dtype for dtype in dtypes if np.dtype(dtype).kind in kinds]))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.multi(op_type, 1, *inputs, **attributes)[0]

    def multi(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """A number among the inputs becomes a constant like its neighbour, and a list one of int64. So does an
        attribute that this opset takes as an input. An attribute that is None is left out."""
        operands, (slots, attribute_names) = list(inputs), _signature(op_type, self.opset)
        attributes = {key: value for key, value in attributes.items() if value is not None}
        for key in [key for key in attributes if key not in attribute_names]:
            self.require(key in slots)
            operands += [None] * (slots.index(key) + 1 - len(operands))
            operands[slots.index(key)] = attributes.pop(key)
        self.require(not any(isinstance(value, Value) or value == [] for value in attributes.values()))
        like = next((v for v in reversed(inputs) if isinstance(v, Value) and not isinstance(v.arrays[0], list)), None)
        names = []
        for operand in operands:
            if isinstance(operand, int | float | list):
                operand = self.constant(operand, np.int64 if isinstance(operand, list) or not like else like.dtype)
            names.append(operand.name if operand else "")
        return self.add(helper.make_node(op_type, names, [], **attributes), count)

    def contrib(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        self.domains[CONTRIB] = 1
        return self.add(helper.make_node(op_type, [v.name for v in inputs], [], domain=CONTRIB, **attributes))[0]

    def add(self, node: onnx.NodeProto, count: int = 1, after: Sequence[onnx.NodeProto] = ()) -> list[Value]:
        """The nodes in `after` come first, and have hidden results."""
        nodes = [*after, node]
        names = dict.fromkeys(name for each in nodes for name in names_read(each) if name in self.values)
        read = [self.values[name] for name in names]
        outputs = [self.new_value("v", {}) for _ in range(count)]
        node.output.extend(value.name for value in outputs)
        self.require(all(len(v.arrays[0]) for v in read if isinstance(v.arrays[0], list)))
        inputs = [declare(value.name, value.arrays[0]) for value in read]
        graph = helper.make_graph(nodes, "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
        try:
            session = open_bytes(self.model_of(graph))
        except Exception as error:
            raise RejectedError from error
        self.keep_feeds(lambda feed: self._run(session, read, outputs, feed))
        if node.op_type.startswith("Concat"):
            self.keep_feeds(lambda feed: not breaks_concat(node, [value.arrays[feed] for value in read]))
        self.nodes += nodes
        moves = node.op_type in EXACT_OPERATORS and all(value.exact for value in read)
        for value in outputs:
            if isinstance(value.arrays[0], np.ndarray):
                value.exact = moves or value.dtype.kind != "f"
                self.pool.append(value)
            else:
                value.exact = moves
        return outputs

    def _run(self, session: ort.InferenceSession, read: list[Value], outputs: list[Value], feed: int) -> bool:
        try:
            results = session.run(None, {value.name: value.arrays[feed] for value in read})
        except Exception:
            return False
        for value, result in zip(outputs, results, strict=True):
            value.arrays[feed] = result
            if isinstance(result, np.ndarray) and not (result.ndim == value.rank and is_tame(result)):
                return False
        return True

    def attempt(self, motif: Callable[["Builder"], Value]) -> Value | None:
        lists: list[list[Any]] = [self.nodes, self.inputs, self.initializers, self.functions, self.pool, self.exported]
        lengths, feeds = [len(items) for items in lists], self.feeds
        try:
            return motif(self)
        except RejectedError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            self.feeds = feeds
            return None

    @contextmanager
    def private(self) -> Iterator[None]:
        """Keeps the values made inside from other motifs."""
        length = len(self.pool)
        try:
            yield
        finally:
            del self.pool[length:]

    def subgraph(self, inputs: Sequence[Value], build: Callable[[], Sequence[Value]]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        try:
            with self.private():
                outputs = [self.op("Identity", value) for value in build()]
            sides = [[declare(v.name, v.arrays[0], [None] * v.rank) for v in side] for side in (inputs, outputs)]
            return helper.make_graph(self.nodes, f"graph{len(self.values)}", sides[0], sides[1])
        finally:
            self.nodes = outer

    def model_of(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        versions = {"": self.opset, "local": int(bool(self.functions)), **self.domains}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items() if version]
        return onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=self.ir_version, functions=self.functions)

    def finish(self, outputs: Sequence[Value]) -> Case:
        declared = [declare(value.name, value.arrays[0], [None] * value.rank) for value in dict.fromkeys(outputs)]
        model = self.model_of(helper.make_graph(self.nodes, "g", self.inputs, declared, self.initializers))
        model.graph.value_info.extend(self.hidden)
        return model, [{v.name: self.values[v.name].arrays[feed] for v in self.inputs} for feed in self.feeds]
