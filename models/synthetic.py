"""Writes a Llama-shaped decoder of any size with random weights, spelled as the TorchScript exporter would.

    python -m models.synthetic build/large --layers 13 --hidden 2048 [--inline]

A layer holds about 49 * hidden**2 bytes. The weights are streamed, and are the same with and without --inline, which
writes one file even above the 2 GiB that protobuf can parse.
"""

import argparse
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np
import onnx

from models.case import Case
from models.feeds import ENCODER_STEPS, text_inputs

VOCABULARY = 2000
CHUNK_ELEMENTS = 1 << 21

# ONNX text with three additions: `[1]`, `1` and `1.0` as an operand become Constant nodes, `$name` is a parameter, and
# a name that starts with `_` is private to one use of the block.
START = """
    embedded = Gather(embedding, input_ids)
    _positions = Unsqueeze(position_ids, [2])
    _steps = Cast<to = 1>(_positions)
    _half_angles = Mul(_steps, frequencies)
    _angles = Concat<axis = -1>(_half_angles, _half_angles)
    cos = Cos(_angles)
    sin = Sin(_angles)
    _shape = Shape(input_ids)
    _length = Gather(_shape, 1)
    _keys = Range(0, _length, 1)
    _queries = Unsqueeze(_keys, [1])
    _causal = GreaterOrEqual(_queries, _keys)
    _padding = Unsqueeze(attention_mask, [1,2])
    _real = Cast<to = 9>(_padding)
    _visible = And(_causal, _real)
    mask = Where(_visible, 0.0, -3.4028234e38)
"""
NORM = """
    _squares = Pow($x, 2.0)
    _mean = ReduceMean<axes = [-1]>(_squares)
    _shifted = Add(_mean, 1.0e-6)
    _root = Sqrt(_shifted)
    _inverse = Div(1.0, _root)
    _normal = Mul($x, _inverse)
    $y = Mul($scale, _normal)
"""
RESHAPE = """
    _shape0 = Shape($like)
    _batch = Gather(_shape0, 0)
    _shape1 = Shape($like)
    _length = Gather(_shape1, 1)
    _dim0 = Unsqueeze(_batch, [0])
    _dim1 = Unsqueeze(_length, [0])
    _target = Concat<axis = 0>(_dim0, _dim1, $rest)
    $y = Reshape($x, _target)
"""
ROTATE = """
    _low = Slice($x, [0], [$half], [3])
    _high = Slice($x, [$half], [9223372036854775807], [3])
    _negated = Neg(_high)
    _turned = Concat<axis = -1>(_negated, _low)
    _cos = Unsqueeze(cos, [1])
    _sin = Unsqueeze(sin, [1])
    _straight = Mul($x, _cos)
    _across = Mul(_turned, _sin)
    $y = Add(_straight, _across)
"""
ATTEND = """
    _keys = Transpose<perm = [0, 1, 3, 2]>($k)
    _products = MatMul($q, _keys)
    _scores = Mul(_products, $scale)
    _masked = Add(_scores, mask)
    _weights = Softmax<axis = -1>(_masked)
    _mixed = MatMul(_weights, $v)
    $y = Transpose<perm = [0, 2, 1, 3]>(_mixed)
"""
GATE = """
    _sigmoid = Sigmoid($gate)
    _silu = Mul($gate, _sigmoid)
    $y = Mul(_silu, $up)
"""
NODES_PER_LAYER = 129


def _constant(literal: str) -> str:
    if literal.startswith("["):
        return f"int64[{literal.count(',') + 1}] {{{literal[1:-1]}}}"
    return f"{'float' if '.' in literal else 'int64'} {{{literal}}}"


class _Builder:
    def __init__(self, hidden: int, head_size: int) -> None:
        self.hidden, self.head_size = hidden, head_size
        self.lines: list[str] = []
        self.weights = {"embedding": (VOCABULARY, hidden), "frequencies": (head_size // 2,)}

    def add(self, block: str, **parameters: object) -> str:
        """Appends the nodes of a block, and returns the name that stands for `$y`."""
        prefix = f"v{len(self.lines)}"
        text = Template(re.sub(r"\b_", f"{prefix}_", block)).substitute({"y": prefix} | parameters)
        for line in text.strip().splitlines():
            head, operands = line.removesuffix(")").split("(")
            self.lines.append(f"{head}({', '.join(map(self._operand, operands.split(', ')))})")
        return prefix

    def _operand(self, text: str) -> str:
        if text[0].isalpha():
            return text
        name = f"c{len(self.lines)}"
        self.lines.append(f"{name} = Constant<value = {_constant(text)}>()")
        return name

    def weight(self, *shape: int) -> str:
        name = f"weight{len(self.weights)}"
        self.weights[name] = shape
        return name

    def linear(self, x: str, rows: int, columns: int, **parameters: str) -> str:
        return self.add("$y = MatMul($x, $w)", x=x, w=self.weight(rows, columns), **parameters)

    def norm(self, x: str) -> str:
        return self.add(NORM, x=x, scale=self.weight(self.hidden))

    def heads(self, x: str) -> str:
        rest = f"[{self.hidden // self.head_size},{self.head_size}]"
        split = self.add(RESHAPE, x=self.linear(x, self.hidden, self.hidden), like=x, rest=rest)
        return self.add("$y = Transpose<perm = [0, 2, 1, 3]>($x)", x=split)

    def attention(self, x: str) -> str:
        q, k = (self.add(ROTATE, x=self.heads(x), half=self.head_size // 2) for _ in range(2))
        mixed = self.add(ATTEND, q=q, k=k, v=self.heads(x), scale=self.head_size**-0.5)
        return self.linear(self.add(RESHAPE, x=mixed, like=x, rest=f"[{self.hidden}]"), self.hidden, self.hidden)

    def mlp(self, x: str) -> str:
        inner = self.hidden * 11 // 4
        gated = self.add(GATE, gate=self.linear(x, self.hidden, inner), up=self.linear(x, self.hidden, inner))
        return self.linear(gated, inner, self.hidden)

    def build(self, layers: int) -> onnx.ModelProto:
        """Returns the model without its initializers."""
        self.add(START)
        x = "embedded"
        for _ in range(layers):
            for block in (self.attention, self.mlp):
                x = self.add("$y = Add($x, $update)", x=x, update=block(self.norm(x)))
        self.linear(self.norm(x), self.hidden, VOCABULARY, y="logits")
        inputs = ", ".join(f"int64[batch, length] {name}" for name in ("input_ids", "attention_mask", "position_ids"))
        header = f'<ir_version: 8, opset_import: ["" : 17]> g ({inputs}) => (float[batch, length, {VOCABULARY}] logits)'
        model = onnx.parser.parse_model("\n".join([header, "{", *self.lines, "}"]))
        for node in model.graph.node:
            node.name = f"/{node.output[0]}/{node.op_type}"
        return model


@dataclass(frozen=True)
class _Weight:
    name: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def header(self) -> onnx.TensorProto:
        return onnx.TensorProto(name=self.name, dims=self.shape, data_type=onnx.TensorProto.FLOAT)

    def chunks(self, noise: np.ndarray) -> Iterator[memoryview]:
        """Drawing every number afresh would take longer than writing it. Offsets and scales keep chunks distinct."""
        rng = np.random.default_rng(list(self.name.encode()))
        centre, spread = (1, 0.1) if len(self.shape) == 1 else (0, self.shape[0] ** -0.5)
        for left in range(math.prod(self.shape), 0, -CHUNK_ELEMENTS):
            window = noise[rng.integers(CHUNK_ELEMENTS) :][: min(left, CHUNK_ELEMENTS)]
            yield (window * (spread * rng.uniform(0.9, 1.1)) + centre).data


def _write_external(model: onnx.ModelProto, weights: list[_Weight], noise: np.ndarray, path: Path) -> None:
    location = f"{path.name}_data"
    with path.with_name(location).open("wb") as data:
        for weight in weights:
            tensor = weight.header()
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", data.tell()), ("length", weight.size_bytes)):
                tensor.external_data.add(key=key, value=str(value))
            model.graph.initializer.append(tensor)
            data.writelines(weight.chunks(noise))
    path.write_bytes(model.SerializeToString())


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _open_field(number: int, start: bytes, more_bytes: int) -> bytes:
    """Encodes a length-delimited field as far as `start`. The caller writes `more_bytes` after it."""
    return _varint(number * 8 + 2) + _varint(len(start) + more_bytes) + start


def _write_inline(model: onnx.ModelProto, weights: list[_Weight], noise: np.ndarray, path: Path) -> None:
    openings = {}
    for weight in weights:
        raw_data = _open_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, b"", weight.size_bytes)
        start = weight.header().SerializeToString() + raw_data
        openings[weight] = _open_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, start, weight.size_bytes)
    weight_bytes = sum(len(opening) + weight.size_bytes for weight, opening in openings.items())
    graph = _open_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, model.graph.SerializeToString(), weight_bytes)
    model.ClearField("graph")
    with path.open("wb") as file:
        file.write(model.SerializeToString() + graph)
        for weight, opening in openings.items():
            file.write(opening)
            file.writelines(weight.chunks(noise))


def write_decoder(folder: Path, layers: int, hidden: int, inline: bool = False) -> Case:
    """`hidden` is a multiple of 16, and of 64 from 256 on."""
    case, head_size = Case(folder), min(64, hidden // 4)
    builder = _Builder(hidden, head_size)
    model = builder.build(layers)
    weights = [_Weight(name, shape) for name, shape in builder.weights.items()]
    noise = np.random.default_rng(0).standard_normal(2 * CHUNK_ELEMENTS, np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (_write_inline if inline else _write_external)(model, weights, noise, case.model)
    feeds = [text_inputs(step, VOCABULARY) for step in ENCODER_STEPS]
    for feed in feeds:
        del feed["token_type_ids"]
    description = {"about": f"A decoder with {layers} layers of width {hidden}.", "rtol": 1e-3, "atol": 1e-3}
    peer = {"model_type": "gpt2", "num_heads": hidden // head_size, "hidden_size": hidden}
    case.complete(feeds, description | {"attention_blocks": layers, "norms": 2 * layers + 1, "peer": peer}, ["logits"])
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the case to write")
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--hidden", type=int, required=True, help="a multiple of 64")
    parser.add_argument("--inline", action="store_true", help="keep the weights in model.onnx")
    print(write_decoder(**vars(parser.parse_args())).model)


if __name__ == "__main__":
    main()
