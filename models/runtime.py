"""Runs models on ONNX Runtime's CPU provider and compares their outputs.

A `Runtime` is a child process in any Python environment, so one test can try several releases, and a kernel that
crashes fails only that test. The child runs this file, which therefore imports nothing but numpy and the runtime.
"""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

# numpy 1 cannot read what numpy 2 writes with a later one.
PICKLE_PROTOCOL = 4


class RunError(Exception):
    """The runtime refused to load or run the model, or crashed."""


def open_session(model: Path, optimize: bool = False, threads: int = 1) -> ort.InferenceSession:
    """`optimize` leaves the runtime's own graph optimizations on, as they are by default. 0 threads is its default."""
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would slow the next session.
    options.log_severity_level = 4
    return ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def run_session(session: ort.InferenceSession, feed: dict[str, Any]) -> dict[str, Any]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


class Runtime:
    """The release that the interpreter `python` imports. Its process starts on first use, and again after a crash."""

    def __init__(self, python: Path | str = sys.executable, name: str = "newest") -> None:
        self.python, self.name = python, name
        self._child: subprocess.Popen[bytes] | None = None

    def __repr__(self) -> str:
        return f"ort-{self.name}"

    def run(self, model: Path, feed: dict[str, Any], optimize: bool = False) -> dict[str, Any]:
        return self.run_all(model, [feed], optimize)[0]

    def run_all(self, model: Path, feeds: list[dict[str, Any]], optimize: bool = False) -> list[dict[str, Any]]:
        """Returns the outputs by name for each feed. With no feeds, only checks that the model loads."""
        if self._child is None:
            self._child = subprocess.Popen([self.python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((model.resolve(), feeds, optimize), self._child.stdin, PICKLE_PROTOCOL)
            self._child.stdin.flush()
            error, outputs = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            error = "the process crashed"
        if error:
            raise RunError(f"{self} on {model.name}: {error}")
        return outputs

    def close(self) -> None:
        if self._child is not None:
            self._child.communicate()
            self._child = None


def assert_close(
    got: dict[str, Any],
    want: dict[str, Any],
    rtol: float = 1e-4,
    atol: float = 1e-5,
    defined: dict[str, np.ndarray] | None = None,
    label: str = "",
) -> None:
    """Checks names, types, shapes and values. Where a mask in `defined` is false, any finite value will do."""
    assert list(got) == list(want), f"{label}: the outputs are {list(got)}, not {list(want)}"
    for name in want:
        _assert_value_close(got[name], want[name], rtol, atol, (defined or {}).get(name, True), f"{label}: '{name}'")


def _assert_value_close(got: Any, want: Any, rtol: float, atol: float, defined: Any, label: str) -> None:
    assert type(got) is type(want), f"{label} is a {type(got).__name__}, not a {type(want).__name__}"
    if isinstance(want, list):
        assert len(got) == len(want), f"{label} has {len(got)} elements, not {len(want)}"
        for got_element, want_element in zip(got, want, strict=True):
            _assert_value_close(got_element, want_element, rtol, atol, defined, label)
    elif isinstance(want, np.ndarray) and want.dtype.kind == "f":
        assert got.shape == want.shape, f"{label} has the shape {got.shape}, not {want.shape}"
        got = np.where(np.logical_not(defined) & np.isfinite(got), want.astype(got.dtype), got)
        np.testing.assert_allclose(got, want, rtol, atol, err_msg=label, strict=True)
    else:
        np.testing.assert_array_equal(got, want, err_msg=label, strict=True)


def _serve() -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        model, feeds, optimize = pickle.load(sys.stdin.buffer)
        answer: tuple[str, list[dict[str, Any]]]
        try:
            session = open_session(model, optimize)
            answer = "", [run_session(session, feed) for feed in feeds]
            del session  # It holds the weights and the data files.
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", []
        pickle.dump(answer, sys.stdout.buffer, PICKLE_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
