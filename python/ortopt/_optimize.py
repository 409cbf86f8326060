"""Optimizing one model in one call."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, overload

from . import _core
from ._model import Pipeline, Report, Source, StrPath, Verify, Weights, as_report, load, make_options

if TYPE_CHECKING:
    from onnx import ModelProto


@overload
def optimize(
    model: Source,
    output: StrPath,
    *,
    pipeline: Pipeline = "default",
    target: str | None = None,
    provider: str | None = None,
    verify: bool | Verify = False,
    weights: Weights | None = None,
) -> Report: ...


@overload
def optimize(
    model: Source,
    output: None = None,
    *,
    pipeline: Pipeline = "default",
    target: str | None = None,
    provider: str | None = None,
    verify: bool | Verify = False,
    weights: Weights | None = None,
) -> ModelProto: ...


def optimize(
    model: Source,
    output: StrPath | None = None,
    *,
    pipeline: Pipeline = "default",
    target: str | None = None,
    provider: str | None = None,
    verify: bool | Verify = False,
    weights: Weights | None = None,
) -> Report | ModelProto:
    """Writes the result to `output` and returns the report, or without an output returns the result.

    `target` and `provider` default to the pipeline's own. `weights` is as for `load`.
    """
    options = make_options(pipeline, target, provider, verify)
    if output is not None and not weights and isinstance(model, str | os.PathLike):
        return as_report(_core.optimize_file(model, output, options))
    loaded = load(model, weights=weights)
    if verify:
        with tempfile.TemporaryDirectory(prefix="ortopt-") as folder:  # The runtime reads files.
            source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
            loaded.save(source)
            report = as_report(_core.optimize_file(source, result if output is None else output, options))
            return load(result).to_proto() if output is None else report
    report = as_report(loaded._core.run(options, output))
    return loaded.to_proto() if output is None else report
