"""Models in memory, and the pipelines that run on them."""

from __future__ import annotations

import importlib.util
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _core
from .errors import ModelError, ModelWarning, PipelineError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from onnx import ModelProto

StrPath: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "StrPath | ModelProto | bytes"
Weights: TypeAlias = "Mapping[str, ArrayLike]"
#: Edits the model that it is given. A string that it returns is a note in the report.
Pass: TypeAlias = Callable[["Model"], str | None]
#: A preset or file, what such a file holds, or a list of steps.
Pipeline: TypeAlias = StrPath | Mapping[str, Any] | Sequence[str | Mapping[str, Any] | Pass]
#: What `ortopt --json` prints.
Report: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Verify:
    """The options of `--verify`."""

    inputs: StrPath | Sequence[StrPath] = ()
    rtol: float | None = None
    atol: float | None = None
    runtime: StrPath | None = None
    timeout: int = 600

    def paths(self) -> list[StrPath]:
        return [self.inputs] if isinstance(self.inputs, str | os.PathLike) else list(self.inputs)


class Model:
    """A model to inspect, edit, optimize and save. `load` makes one."""

    def __init__(self, core: _core.Model) -> None:
        self._core = core

    @property
    def graph(self) -> _core.Graph:
        return self._core.graph

    @property
    def ir_version(self) -> int:
        return self._core.ir_version

    def opset(self, domain: str = "") -> int:
        """The version of a domain; 0 if the model does not import it."""
        return self._core.opset(domain)

    @property
    def weights(self) -> Mapping[str, NDArray]:
        """The main graph's initializers by name, as read-only views. Each is made when it is asked for."""
        return _WeightViews(self.graph)

    def add_output(self, value: _core.Value, name: str | None = None) -> None:
        _core.add_output(self._core, value, value.name if name is None else name)

    def remove_output(self, name: str) -> None:
        _core.remove_output(self._core, name)

    def validate(self) -> None:
        """Checks the edits so far, and brings types and shapes up to date. Running and saving do this first."""
        self._core.validate()

    def inspect(self) -> dict[str, Any]:
        """What `ortopt inspect --json` prints."""
        return json.loads(self._core.inspect())

    def run(self, pipeline: Pipeline = "default", *, target: str | None = None, provider: str | None = None) -> Report:
        """Optimizes in place. If a pass fails, the model must be loaded again."""
        return as_report(self._core.run(make_options(pipeline, target, provider), None))

    def save(self, path: StrPath) -> None:
        """Writes the model whole or not at all. Above 2 GiB the weights go into a data file beside it."""
        self._core.save(path)

    def to_text(self) -> str:
        """ONNX's text syntax, without the tensors above 1 KiB."""
        return self._core.text()

    def to_bytes(self) -> bytes:
        return self._core.serialize().view().tobytes()

    def to_proto(self) -> ModelProto:
        import onnx

        return onnx.ModelProto.FromString(self._core.serialize().view().data)  # type: ignore[arg-type]


class _WeightViews(Mapping[str, "NDArray"]):
    def __init__(self, graph: _core.Graph) -> None:
        self._values = {value.name: value for value in graph.initializers}

    def __getitem__(self, name: str) -> NDArray:
        array = self._values[name].weight
        if array is None:
            raise ModelError(f"'{name}' is a sparse tensor, which has no view")
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def load(model: Source, *, weights: Weights | None = None) -> Model:
    """Reads a file, a ModelProto or its bytes. A file's weights stay in it until they are needed.

    `weights` gives arrays for initializers or inputs by name. They are not copied, and must not change afterwards.
    """
    if isinstance(model, str | os.PathLike) and not weights:
        return Model(_core.load(model, {}))
    from . import _arrays

    tensors = {name: _arrays.as_tensor(array, share=True) for name, array in (weights or {}).items()}
    source = model if isinstance(model, str | os.PathLike) else _arrays.of_bytes(_serialize(model))
    return Model(_core.load(source, tensors))


def _serialize(model: ModelProto | bytes) -> bytes:
    if isinstance(model, bytes):
        return model
    if not hasattr(model, "SerializeToString"):
        raise TypeError(f"a model is a path, an onnx.ModelProto or bytes, not {type(model).__name__}")
    try:
        return model.SerializeToString()
    except Exception as error:  # The type depends on protobuf's version.
        raise ModelError("protobuf cannot serialize the model. Above 2 GiB, give a path or use weights=") from error


def steps_of(pipeline: StrPath) -> list[Any]:
    """The steps of a preset or file, to make another pipeline from."""
    return json.loads(_core.Options.open(pipeline).to_json())["passes"]


def make_options(
    pipeline: Pipeline, target: str | None, provider: str | None, verify: bool | Verify = False
) -> _core.Options:
    if isinstance(pipeline, str | os.PathLike):
        options = _core.Options.open(pipeline)
    elif isinstance(pipeline, Mapping):
        options = _core.Options.parse(_to_json(pipeline))
    else:
        options = _core.Options()
        for step in pipeline:
            if callable(step):
                _add_pass(options, step)
            else:
                options.add_steps(_to_json([step]))
    options.set_target(target, provider)
    if verify:
        set_verify(options, verify if isinstance(verify, Verify) else Verify())
    return options


def _add_pass(options: _core.Options, function: Pass) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    options.add_function(name, lambda lent: function(Model(lent)))


def _to_json(value: object) -> str:
    try:
        return json.dumps(value, default=os.fspath)
    except TypeError as error:
        raise PipelineError(f"the pipeline is not JSON: {error}. A Python pass goes in a plain list") from error


def set_verify(options: _core.Options, verify: Verify) -> None:
    if any(number is not None and not number >= 0 for number in (verify.rtol, verify.atol)) or verify.timeout <= 0:
        raise PipelineError("rtol and atol must be 0 or more, and timeout more than 0")
    runtime = verify.runtime or _importable_runtime()
    options.set_verify(verify.paths(), runtime, verify.rtol, verify.atol, verify.timeout)


def _importable_runtime() -> Path | None:
    """The library of the onnxruntime that this interpreter would import, unless the user has named another."""
    spec = None if "ORTOPT_ONNXRUNTIME" in os.environ else importlib.util.find_spec("onnxruntime")
    return next(Path(spec.origin).parent.glob("capi/libonnxruntime.so*"), None) if spec and spec.origin else None


def as_report(result: tuple[str, str]) -> Report:
    report, warning_text = result
    if warning_text:
        warnings.warn(warning_text.strip().removeprefix("warning: "), ModelWarning, stacklevel=3)
    return json.loads(report)
