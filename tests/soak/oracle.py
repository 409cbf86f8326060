"""Optimizes one model, and lets ONNX Runtime judge the result."""

import json
import random
import re
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models.runtime import RunError, Runtime
from tests.soak.builder import Feed
from tests.soak.shapes import with_all_values_as_outputs, wrong_shapes

ROOT = Path(__file__).parents[2]


class UnfitError(Exception):
    """ortopt refused, as it may, to move the model to an opset or a release that cannot express it."""


class FindingError(Exception):
    """A fault of ortopt. Shrinking keeps the kind."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def choose_arguments(seed: int) -> list[str]:
    """The default pipeline, or passes in a random order, for a random target."""
    rng = random.Random(seed)
    target = rng.choice(["auto", "auto", "onnx", "ort", "ort", "ort-1.16", "ort-1.20"])
    # The newest release runs the forms for CUDA on its CPU provider too.
    provider = rng.choice([None, "cpu", "cuda" if target == "ort" else None])
    arguments = ["--target", target] + (["--provider", provider] if provider else [])
    if rng.random() < 0.3:
        convert = {"pass": "convert-opset", "opset": rng.choice([11, 13, 14, 17, 18, 19])}
        passes = rng.choices(["simplify", "fuse", "fuse", convert], k=rng.randint(1, 3))
        arguments += ["--passes", json.dumps(passes, separators=(",", ":"))]
    return arguments


def difference(got: dict[str, Any], want: dict[str, Any], tolerance: float) -> str:
    """Empty if the outputs agree. Floats may differ by `tolerance` times the larger of 1 and their typical size."""
    if list(got) != list(want):
        return f"the outputs are {list(got)}, not {list(want)}"
    for name, expected in want.items():
        actual = got[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.abs(expected) < 9000]).max(initial=1)
            same = np.isclose(
                actual.astype(float), expected.astype(float), tolerance, tolerance * scale, equal_nan=True
            )
        else:
            same = actual == expected
        if not np.all(same):
            return f"{name} has {actual[~same][:4]} for {expected[~same][:4]}"
    return ""


@dataclass
class Checker:
    folder: Path
    binary: Path = ROOT / "build" / "bin" / "ortopt"
    newest: Runtime = field(default_factory=Runtime)
    oldest: Runtime = field(default_factory=lambda: Runtime(ROOT / ".venv-ort116" / "bin" / "python", "1.16.3"))
    applied: Counter[str] = field(default_factory=Counter)  # The rules that fired in the last check.

    def close(self) -> None:
        self.newest.close()
        self.oldest.close()

    def check(self, model: onnx.ModelProto, feeds: list[Feed], arguments: list[str]) -> None:
        """Raises FindingError or UnfitError, or RunError if the source itself does not run."""
        source, inferred, result = (self.folder / f"{name}.onnx" for name in ("source", "inferred", "result"))
        onnx.save(model, source)
        self.applied = Counter()
        expected = self.newest.run_all(source, feeds)
        self._ortopt(source, inferred, ["--passes", "infer-shapes"])
        self._check_shapes(inferred, feeds, "wrong shape in the source")

        report = self._ortopt(source, result, arguments)
        for step in report["passes"]:
            self.applied.update(step["applied"])
        if "onnx" in arguments:
            try:
                onnx.checker.check_model(result)
            except onnx.checker.ValidationError as error:
                raise FindingError("invalid result", str(error)) from error
        tolerance = 3e-2 if re.search("float16|to: int = 10>", onnx.printer.to_text(model)) else 1e-3
        runtimes = [self.newest]
        if arguments[1] in ("auto", "onnx", "ort-1.16"):
            runtimes.append(self.oldest)
        for runtime in runtimes:
            for optimize in (False, True):
                fault = self._fault(runtime, result, optimize, feeds, expected, tolerance)
                if not fault:
                    continue
                # A runtime cannot judge the result if it gets the source wrong, as it is or with its true shapes.
                excuses = [self._fault(runtime, m, optimize, feeds, expected, tolerance) for m in (source, inferred)]
                # But a source that is too new for the named target must have been made to fit.
                fitted = arguments[1] == "ort-1.16" and not optimize and "Unsupported model IR" in str(excuses[0])
                if not any(excuses) or (fitted and fault[0] == "failure"):
                    raise FindingError(f"{fault[0]} on {runtime}" + " with its optimizations" * optimize, fault[1])
        self._check_shapes(result, feeds, "wrong shape in the result")

    def _ortopt(self, source: Path, result: Path, arguments: list[str]) -> dict[str, Any]:
        may_refuse = re.search("convert-opset|ort-1", " ".join(arguments))
        command = [str(self.binary), str(source), "-o", str(result), "--json", *arguments]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        except subprocess.TimeoutExpired as error:
            raise FindingError("hang", " ".join(arguments)) from error
        if done.returncode == 1 and re.search(r": (convert-opset|fit-target): ", done.stderr) and may_refuse:
            raise UnfitError(done.stderr)
        if done.returncode != 0:
            raise FindingError("refusal" if done.returncode == 1 else "crash", done.stderr.strip()[-400:])
        report = json.loads(done.stdout)
        if report["defects"]:
            raise FindingError("false defect", report["defects"][0])
        if any("still firing" in note for step in report["passes"] for note in step["notes"]):
            raise FindingError("rules undo each other", str(report["passes"])[:400])
        return report

    @staticmethod
    def _fault(
        runtime: Runtime, model: Path, optimize: bool, feeds: list[Feed], expected: list[Feed], tolerance: float
    ) -> tuple[str, str] | None:
        try:
            outputs = runtime.run_all(model, feeds, optimize)
        except RunError as error:
            # The runtime's own optimizer fuses a Transpose into a MatMul of doubles, for which it has no kernel.
            if optimize and "MatMul_With_Transpose" in str(error) and "FusedMatMul" in str(error):
                return None
            return "failure", str(error)[-400:]
        for got, want in zip(outputs, expected, strict=True):
            if text := difference(got, want, tolerance):
                return "wrong result", text
        return None

    def all_values(self, model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
        exposed = self.folder / "exposed.onnx"
        onnx.save(with_all_values_as_outputs(model), exposed)
        return self.newest.run_all(exposed, feeds) if model.graph.node else [{} for _ in feeds]

    def _check_shapes(self, path: Path, feeds: list[Feed], kind: str) -> None:
        model = onnx.load(path)
        for feed, values in zip(feeds, self.all_values(model, feeds), strict=True):
            if wrong := wrong_shapes(model, feed, values):
                raise FindingError(kind, wrong[0])
