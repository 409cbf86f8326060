"""The native module. Graph, Node and Value are public; the rest serves the package."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Path: TypeAlias = str | os.PathLike[str]
_Attribute: TypeAlias = int | float | str | Sequence[int] | Sequence[float] | Sequence[str] | NDArray | np.generic

VERSION: str

class Value:
    """An input, an initializer or the result of a node."""

    @property
    def name(self) -> str:
        """Only a label. That of a new node's output is empty until the model is written."""
    @property
    def stale(self) -> bool:
        """Whether any other use would raise StaleError."""
    @property
    def dtype(self) -> str | None:
        """In ONNX's spelling: "float", "float16", "int64"."""
    @property
    def shape(self) -> list[int | str] | None:
        """As proved. A size may be an expression: "past + seq". None if the rank is unknown."""
    @property
    def producer(self) -> Node | None: ...
    @property
    def readers(self) -> list[Node]:
        """One for each use by a node, in no meaningful order."""
    @property
    def is_input(self) -> bool: ...
    @property
    def is_output(self) -> bool: ...
    @property
    def constant(self) -> NDArray | None:
        """The result of a Constant node, or an initializer that no caller can override."""
    @property
    def weight(self) -> NDArray | None:
        """The initializer, which for an input is only a default."""
    def set_weight(self, array: ArrayLike) -> None: ...
    def replace_uses(self, replacement: Value) -> None:
        """Redirects all readers and outputs, except the nodes that `replacement` is computed from."""

class Node:
    @property
    def name(self) -> str: ...
    @property
    def stale(self) -> bool: ...
    @property
    def op(self) -> str:
        """With its domain, unless that is the standard one: "Add", "com.microsoft.Gelu"."""
    @property
    def graph(self) -> Graph: ...
    @property
    def inputs(self) -> list[Value | Any]:
        """An omitted one is None."""
    @property
    def outputs(self) -> list[Value | Any]:
        """An omitted one is None."""
    @property
    def attributes(self) -> dict[str, Any]:
        """As written. A tensor is an array, and a subgraph a Graph."""
    def attribute(self, name: str) -> Any:
        """As written, or else the opset's default, or else None."""
    def set_attribute(self, name: str, value: _Attribute | None) -> None: ...
    def set_input(self, slot: int, value: Value | None) -> None: ...
    def remove(self) -> None:
        """Its outputs must be unused."""

class Graph:
    @property
    def name(self) -> str: ...
    @property
    def stale(self) -> bool: ...
    @property
    def inputs(self) -> list[Value]: ...
    @property
    def outputs(self) -> dict[str, Value]: ...
    @property
    def initializers(self) -> list[Value]: ...
    def nodes(self, op: str | None = None, *, recursive: bool = False) -> list[Node]:
        """In order. With `op`, leaves out nodes that have a defect or an attribute that the operator lacks."""
    def find(self, name: str) -> Value | None: ...
    def add_node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, _Attribute | None] | None = None,
        *,
        outputs: int = 1,
    ) -> Node:
        """Places the node right after its inputs, and infers its outputs."""
    def add_weight(self, name: str, array: ArrayLike) -> Value: ...

class Tensor:
    @staticmethod
    def of_bytes(dtype: str, dims: Sequence[int], data: NDArray[np.uint8], /) -> Tensor: ...
    @staticmethod
    def of_strings(dims: Sequence[int], strings: Sequence[bytes], /) -> Tensor: ...
    @property
    def dtype(self) -> str: ...
    @property
    def dims(self) -> list[int]: ...
    def view(self) -> NDArray[np.uint8]: ...
    def strings(self) -> list[str]: ...

class Options:
    @staticmethod
    def open(name_or_file: _Path, /) -> Options: ...
    @staticmethod
    def parse(json: str, /) -> Options: ...
    @staticmethod
    def for_simplify(
        model: Model,
        skip: Sequence[str],
        only_fold: bool,
        skip_shape_inference: bool,
        input_shapes: Sequence[str],
        unused_outputs: Sequence[str],
        max_size: str | None,
        mutable_initializer: bool,
        opset: int | None,
    ) -> Options: ...
    def copy(self) -> Options: ...
    def add_steps(self, json: str, /) -> None: ...
    def add_function(self, name: str, function: Callable[[Model], str | None], /) -> None: ...
    def set_target(self, target: str | None, provider: str | None) -> None: ...
    def set_verify(
        self, inputs: Sequence[_Path], runtime: _Path | None, rtol: float | None, atol: float | None, timeout: int
    ) -> None: ...
    def to_json(self) -> str: ...

class Model:
    @property
    def graph(self) -> Graph: ...
    @property
    def ir_version(self) -> int: ...
    def opset(self, domain: str, /) -> int: ...
    def validate(self) -> None: ...
    def run(self, options: Options, output: _Path | None) -> tuple[str, str]: ...
    def save(self, path: _Path, /) -> None: ...
    def serialize(self) -> Tensor: ...
    def text(self) -> str: ...
    def inspect(self) -> str: ...

def load(source: Tensor | _Path, weights: Mapping[str, Tensor], /) -> Model: ...
def add_output(model: Model, value: Value, name: str, /) -> None: ...
def remove_output(model: Model, name: str, /) -> None: ...
def optimize_file(source: _Path, output: _Path, options: Options, /) -> tuple[str, str]: ...
def plan_batch(
    inputs: Sequence[_Path], output: _Path, /
) -> tuple[list[tuple[Path, Path]], list[tuple[Path, Path]], list[str]]: ...
def update_model(source: _Path, output: _Path, options: Options, force: bool, /) -> str: ...
def failed_model(source: _Path, output: _Path, message: str, /) -> str: ...
def copy_companion(source: _Path, output: _Path, /) -> None: ...
