"""The stand-in for onnxsim.simplify."""

from __future__ import annotations

import dataclasses
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from . import _core
from ._model import Model, Source, Verify, as_report, load, set_verify
from .errors import ModelWarning, PipelineError, VerificationError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnx import ModelProto

# The name None stands for the only input.
Shapes: TypeAlias = Mapping[str, Sequence[int]] | Mapping[None, Sequence[int]]


def simplify(
    model: Source,
    check_n: int = 0,
    perform_optimization: bool = True,
    skip_fuse_bn: bool = False,
    overwrite_input_shapes: Shapes | None = None,
    test_input_shapes: Shapes | None = None,
    skipped_optimizers: Sequence[str] | None = None,
    skip_constant_folding: bool = False,
    skip_shape_inference: bool = False,
    input_data: Mapping[str, NDArray] | None = None,
    dynamic_input_shape: bool = False,
    custom_lib: str | None = None,
    include_subgraph: bool = False,
    unused_output: Sequence[str] | None = None,
    tensor_size_threshold: str | None = None,
    mutable_initializer: bool = False,
    *,
    input_shapes: Shapes | None = None,
    target_opset_version: int | None = None,
    check_rtol: float | None = None,
    check_atol: float | None = None,
) -> tuple[ModelProto, bool]:
    """Returns the simplified model, with standard operators only, and False if `check_n` asked for a check that failed.

    `dynamic_input_shape`, `include_subgraph` and `test_input_shapes` are not needed: dynamic shapes and subgraphs are
    always handled, and the check chooses several sizes itself.
    """
    if custom_lib is not None:
        raise PipelineError("custom_lib is not supported. Leave it out: unknown operators pass through untouched")
    skip = list(skipped_optimizers or ())
    skip += ["fuse_bn_into_conv"] if skip_fuse_bn else []
    skip += ["constant_folding"] if skip_constant_folding else []
    shapes = overwrite_input_shapes or input_shapes or {}
    loaded = load(model)
    options = _core.Options.for_simplify(
        loaded._core,
        skip=skip,
        only_fold=not perform_optimization,
        skip_shape_inference=skip_shape_inference,
        input_shapes=[(f"{name}:" if name else "") + ",".join(map(str, shape)) for name, shape in shapes.items()],
        unused_outputs=unused_output or [],
        max_size=tensor_size_threshold,
        mutable_initializer=mutable_initializer,
        opset=target_opset_version,
    )
    if check_n <= 0:
        as_report(loaded._core.run(options, None))
        return loaded.to_proto(), True
    with tempfile.TemporaryDirectory(prefix="ortopt-") as folder:
        return _run_checked(loaded, options, Path(folder), input_data, Verify(rtol=check_rtol, atol=check_atol))


def _run_checked(
    model: Model, options: _core.Options, folder: Path, feed: Mapping[str, NDArray] | None, verify: Verify
) -> tuple[ModelProto, bool]:
    source, result = folder / "source.onnx", folder / "result.onnx"
    model.save(source)
    if feed:
        _save_feed(feed, folder / "inputs.npz")
        verify = dataclasses.replace(verify, inputs=folder / "inputs.npz")
    checked = options.copy()
    set_verify(checked, verify)
    try:
        report = as_report(_core.optimize_file(source, result, checked))
    except VerificationError as error:  # onnxsim returns the model all the same.
        warnings.warn(str(error), ModelWarning, stacklevel=3)
        model._core.run(options, None)
        return model.to_proto(), False
    return load(result).to_proto(), report["verification"]["verdict"] == "passed"


def _save_feed(feed: Mapping[str, NDArray], path: Path) -> None:
    """As numpy.savez, whose own keywords would clash with the names of inputs."""
    import numpy as np

    with zipfile.ZipFile(path, "w") as archive:
        for name, array in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
