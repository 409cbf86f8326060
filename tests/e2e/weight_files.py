"""A small model whose output depends on every byte of its weights, saved in the layouts that users have."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness import normal, ortopt

FEED = {"x": np.array([2.0], np.float32)}


def make_weights(sizes: Sequence[int], seed: int = 0) -> dict[str, np.ndarray]:
    return {f"w{i}": normal(size, seed=seed * 10_000 + i) for i, size in enumerate(sizes)}


def expected_output(weights: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(list(weights.values())) * FEED["x"]


def make_model(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    graph = helper.make_graph(
        [helper.make_node("Concat", list(weights), ["all"], axis=0), helper.make_node("Mul", ["all", "x"], ["y"])],
        "weights",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def point_at(tensor: onnx.TensorProto, **entries: object) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def move_out(tensor: onnx.TensorProto, folder: Path, location: str) -> None:
    """Appends the tensor's bytes to a data file, unaligned."""
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    with (folder / location).open("ab") as file:
        offset = file.tell() + file.write(b"\xff" * 4)
        point_at(tensor, location=location, offset=offset, length=file.write(tensor.raw_data))


def save_weights(path: Path, weights: dict[str, np.ndarray], locations: Sequence[str] = ()) -> Path:
    """Deals the weights out to `locations` in turn. With none, they stay inline."""
    model = make_model(weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    for index, tensor in enumerate(model.graph.initializer if locations else []):
        move_out(tensor, path.parent, locations[index % len(locations)])
    path.write_bytes(model.SerializeToString())
    return path


def copy(source: Path, result: Path, reshard: dict[str, Any] | None = None, **options: Any) -> Any:
    """Runs no pass, or only `reshard` with these options. `options` are those of `ortopt`."""
    passes = ["--pipeline", "copy"] if reshard is None else ["--passes", json.dumps([{"pass": "reshard", **reshard}])]
    return ortopt(source, "-o", result, *passes, **options)


def contents(folder: Path) -> dict[str, bytes | None]:
    """Every file and folder, hidden ones included."""
    paths = sorted(folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}
