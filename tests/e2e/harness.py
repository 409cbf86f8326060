"""What the end-to-end tests share: the command line, models from ONNX text, and two releases of ONNX Runtime.

source = save_model(tmp_path, TEXT, weights={"w": normal(8, 4)})
result = optimize(source, "--target", "onnx", passes=["simplify"])
assert count_operators(result) == {"MatMul": 1}
assert_same_outputs(source, result, [random_feed(source, N=1), random_feed(source, N=3)])
"""

import json
import os
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models.case import Arrays, count_operators
from models.runtime import RunError, Runtime, assert_close

__all__ = ["RunError", "assert_close", "count_operators"]

ROOT = Path(__file__).parents[2]
ORTOPT = ROOT / os.environ.get("ORTOPT_BINARY", "build/bin/ortopt")
GPT2_TINY = ROOT / "models" / "gpt2-tiny.onnx"

NEWEST = Runtime()
OLDEST = Runtime(ROOT / ".venv-ort116" / "bin" / "python", "1.16.3")
RUNTIMES = (NEWEST, OLDEST)


def ortopt(*arguments: object, status: int | None = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs the command line and checks its exit status, unless `status` is None. `options` go to subprocess.run."""
    command = [str(part) for part in (ORTOPT, *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **{"timeout": 300, **options})
    assert status in (None, done.returncode), f"{' '.join(command)}: exit status {done.returncode}\n{done.stderr}"
    return done


def optimize(source: Path, *arguments: object, passes: Sequence[object] | None = None) -> Path:
    """Optimizes into a new folder beside `source`. `passes` is the list that a pipeline file would hold."""
    folder = Path(tempfile.mkdtemp(prefix="result-", dir=source.parent))
    if passes is not None:
        pipeline = folder.with_suffix(".json")
        pipeline.write_text(json.dumps({"passes": passes}))
        arguments = ("--pipeline", pipeline, *arguments)
    result = folder / "result.onnx"
    ortopt(source, "-o", result, *arguments)
    return result


def save_model(folder: Path, text: str, weights: Arrays | None = None, name: str = "model.onnx") -> Path:
    """Saves ONNX text as a model. `weights` become initializers of the main graph."""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in (weights or {}).items())
    onnx.save(model, folder / name)
    return folder / name


def normal(*shape: int, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
    """The same shape and seed give the same values."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def random_feed(model: Path, **sizes: int) -> Arrays:
    """Fills the required inputs: floats are normal, integers 0 to 3. `sizes` gives dimensions by name; others are 2."""
    graph = onnx.load(model, load_external_data=False).graph
    optional = {tensor.name for tensor in graph.initializer}
    return {value.name: _random_input(value, sizes) for value in graph.input if value.name not in optional}


def _random_input(value: onnx.ValueInfoProto, sizes: dict[str, int]) -> np.ndarray:
    tensor = value.type.tensor_type
    shape = [d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param, 2) for d in tensor.shape.dim]
    dtype, seed = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), zlib.crc32(value.name.encode())
    if dtype.kind in "biu":
        return np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 4, shape).astype(dtype)
    return normal(*shape, seed=seed, dtype=dtype)


def assert_same_outputs(
    source: Path,
    result: Path,
    feeds: Sequence[Arrays] | None = None,
    runtimes: Sequence[Runtime] = RUNTIMES,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    defined: Sequence[Arrays] | None = None,
) -> None:
    """Checks that `result` gives on each runtime, with its optimizations off and on, what `source` gives on the newest.

    `defined` holds, for each feed, masks of the outputs that must match only in places.
    """
    feeds = [random_feed(source)] if feeds is None else list(feeds)
    assert feeds and runtimes, "nothing to compare"
    expected = NEWEST.run_all(source, feeds)
    for runtime in runtimes:
        for optimized in (False, True):
            for index, got in enumerate(runtime.run_all(result, feeds, optimized)):
                label = f"{runtime}, optimizations {'on' if optimized else 'off'}, feed {index}"
                assert_close(got, expected[index], rtol, atol, defined[index] if defined else None, label)
