"""Optimizes models, and lets ONNX Runtime judge the results."""

import json
import random
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from models.runtime import RunError, Runtime, open_session, run_session
from tests.soak.builder import Case, Feed
from tests.soak.shapes import with_all_values_as_outputs, wrong_shapes

RIGHT = "right"
UNFIT = "refused for an older opset or release"
# The first run knows what the source's nodes demand of the sizes, and the second what the result's do.
UNSETTLED = "right, but a second run applies a rule"
NOT_RUN = "source does not run"
NOT_GENERATED = "not generated"


@dataclass
class Verdict:
    kind: str = RIGHT  # Shrinking keeps it.
    detail: str = ""
    applied: Counter[str] = field(default_factory=Counter)  # The rules that fired.

    @property
    def is_fault(self) -> bool:
        return self.kind not in (RIGHT, UNSETTLED, UNFIT, NOT_RUN, NOT_GENERATED)

    def __str__(self) -> str:
        return f"{self.kind}: {' '.join(self.detail.split())}"


class VerdictError(Exception):
    """Ends the checks of one model."""

    def __init__(self, kind: str, detail: str) -> None:
        self.verdict = Verdict(kind, detail)


class LocalRuntime(Runtime):
    """The newest release in this process, which is quicker than in a child, but dies with it."""

    def run_all(self, model: Path, feeds: list[Feed], optimize: bool = False) -> list[Feed]:
        try:
            session = open_session(model, optimize)
            return [run_session(session, feed) for feed in feeds]
        except Exception as error:
            raise RunError(f"{self} on {model.name}: {error}") from error


def choose_arguments(seed: int, preset: str | None = None) -> list[str]:
    """The preset, or else the default pipeline or passes in a random order, for a random target."""
    rng = random.Random(seed)
    target = rng.choice(["auto", "auto", "onnx", "ort", "ort", "ort-1.16", "ort-1.20"])
    # The newest release runs the forms for CUDA on its CPU provider too.
    provider = rng.choice([None, "cpu", "cuda" if target == "ort" else None])
    arguments = ["--target", target] + (["--provider", provider] if provider else [])
    if preset:
        arguments += ["--pipeline", preset]
    elif rng.random() < 0.3:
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
        if not isinstance(actual, np.ndarray):
            return f"{name} is {actual}"
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        same = actual == expected
        if same.all():
            continue
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.abs(expected) < 9000]).max(initial=1)
            same = np.isclose(
                actual.astype(float), expected.astype(float), tolerance, tolerance * scale, equal_nan=True
            )
        if not np.all(same):
            return f"{name} has {actual[~same][:4]} for {expected[~same][:4]}"
    return ""


@dataclass
class Source:
    """A saved model, with what it computes."""

    path: Path
    feeds: list[Feed]
    expected: list[Feed]
    tolerance: float | None  # With None, only failures count.

    def fault(self, runtime: Runtime, model: Path, optimize: bool) -> Verdict | None:
        where = f"on {runtime}" + " with its optimizations" * optimize
        try:
            outputs = runtime.run_all(model, self.feeds, optimize)
        except RunError as error:
            return Verdict(f"failure {where}", str(error)[-400:])
        for got, want in zip(outputs, self.expected, strict=True):
            if self.tolerance and (text := difference(got, want, self.tolerance)):
                return Verdict(f"wrong result {where}", text)
        return None

    def judge(self, result: Path, runtime: Runtime, must_fit: bool = False) -> None:
        """With `must_fit`, a source whose versions are too new for the runtime is no excuse for a failure."""
        for optimize in (False, True):
            fault = self.fault(runtime, result, optimize)
            if not fault:
                continue
            # A runtime cannot judge the result if it gets the source wrong.
            excuse = self.fault(runtime, self.path, optimize)
            too_new = excuse and "Unsupported model IR" in excuse.detail
            if not excuse or (must_fit and too_new and not optimize and fault.kind.startswith("failure")):
                raise VerdictError(fault.kind, fault.detail)


@dataclass
class Checker:
    folder: Path
    binary: Path
    newest: Runtime
    older: Mapping[int, Runtime]  # By minor release.
    compares_values: bool = True

    def close(self) -> None:
        for runtime in (self.newest, *self.older.values()):
            runtime.close()

    def check(self, case: Case, arguments: list[str]) -> Verdict:
        return self.check_all([case], arguments)[0]

    def check_all(self, cases: Sequence[Case], arguments: list[str]) -> list[Verdict]:
        """Starting ortopt costs more than optimizing a graph, so all the cases go through it as one batch."""
        self.save([model for model, _ in cases])
        try:
            runs = {
                "inferred": self._ortopt("source", "inferred", ["--passes", "infer-shapes"]),
                "result": self._ortopt("source", "result", arguments),
                "threaded": self._ortopt("source", "threaded", arguments, jobs=3),
            }
            if not {"--passes", "--pipeline"} & set(arguments) and any(
                "report" in item for item in runs["result"].values()
            ):
                runs["again"] = self._ortopt("result", "again", arguments)
        except VerdictError as error:
            if len(cases) == 1:
                return [error.verdict]
            verdicts = [self.check(case, arguments) for case in cases]
            # If no case does it alone, the batch is at fault.
            return verdicts if any(v.kind == error.verdict.kind for v in verdicts) else [error.verdict, *verdicts[1:]]
        verdicts = []
        for index, case in enumerate(cases):
            items = {stage: run[index] for stage, run in runs.items() if index in run}
            try:
                self._check(index, case, arguments, items)
                verdicts.append(Verdict())
            except VerdictError as error:
                verdicts.append(error.verdict)
            verdicts[-1].applied = _rules_applied(items["result"])
        return verdicts

    def path(self, stage: str, index: int) -> Path:
        return self.folder / stage / f"{index}.onnx"

    def save(self, models: Iterable[onnx.ModelProto]) -> None:
        """Leaves nothing else in the folder."""
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "source").mkdir(parents=True)
        for index, model in enumerate(models):
            self.path("source", index).write_bytes(model.SerializeToString())

    def source(self, index: int, case: Case) -> Source:
        (model, feeds), path = case, self.path("source", index)
        feeds = [*feeds, feeds[0]]  # For shapes that it has seen, the runtime plans its memory ahead.
        tolerance = 3e-2 if re.search("float16|to: int = 10>", onnx.printer.to_text(model)) else 1e-3
        try:
            expected = self.newest.run_all(path, feeds)
        except RunError as error:
            raise VerdictError(NOT_RUN, str(error)) from error
        if any(value is None for outputs in expected for value in outputs.values()):
            raise VerdictError(NOT_RUN, "the runtime leaves an output without a value")
        return Source(path, feeds, expected, tolerance if self.compares_values else None)

    def all_values(self, model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
        if not model.graph.node:
            return [{} for _ in feeds]
        exposed = with_all_values_as_outputs(model)
        try:
            return self._run(exposed, feeds)
        except RunError:
            # Where ONNX's inference is wrong, as for a PRelu that broadcasts its input, only declarations overrule it.
            exposed.graph.value_info.extend(model.graph.value_info)
            return self._run(exposed, feeds)

    def _run(self, model: onnx.ModelProto, feeds: list[Feed]) -> list[Feed]:
        path = self.folder / "exposed.onnx"
        path.unlink(missing_ok=True)  # Overwriting makes some file systems wait for the disk.
        path.write_bytes(model.SerializeToString())
        return self.newest.run_all(path, feeds)

    def _ortopt(self, sources: str, results: str, arguments: list[str], jobs: int = 1) -> dict[int, dict[str, Any]]:
        """Returns the batch report's entries."""
        command = [self.binary, self.folder / sources, "-o", self.folder / results, "--json", f"-j{jobs}", *arguments]
        try:
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)
        except subprocess.TimeoutExpired as error:
            raise VerdictError("hang", f"making '{results}'") from error
        if done.returncode not in (0, 1) or not done.stdout:
            raise VerdictError("crash", f"making '{results}': status {done.returncode}, {done.stderr[-400:]}")
        return {int(Path(item["input"]).stem): item for item in json.loads(done.stdout)["models"]}

    def _check(self, index: int, case: Case, arguments: list[str], items: dict[str, dict[str, Any]]) -> None:
        source, result, target = self.source(index, case), self.path("result", index), arguments[1]
        _check_report(items["inferred"])
        self._check_shapes(self.path("inferred", index), case[1], "wrong shape in the source")
        _check_report(items["result"], may_refuse=bool(re.search("convert-opset|ort-1", " ".join(arguments))))
        if target == "onnx":
            try:
                onnx.checker.check_model(result)
            except onnx.checker.ValidationError as error:
                raise VerdictError("invalid result", str(error)) from error
        source.judge(result, self.newest)
        for minor, runtime in self.older.items():
            named = target.startswith("ort-1.") and minor >= int(target.removeprefix("ort-1."))
            if named or target in ("auto", "onnx"):
                source.judge(result, runtime, must_fit=named)
        self._check_shapes(result, case[1], "wrong shape in the result")
        for stage, kind in (("threaded", "threads change the bytes"), ("again", "a second run changes the bytes")):
            if stage in items:
                _check_report(items[stage])
                if self.path(stage, index).read_bytes() != result.read_bytes():
                    applied = dict(_rules_applied(items[stage]))
                    raise VerdictError(UNSETTLED if stage == "again" and applied else kind, f"it applied {applied}")

    def _check_shapes(self, path: Path, feeds: list[Feed], kind: str) -> None:
        model = onnx.ModelProto.FromString(path.read_bytes())
        try:
            runs = self.all_values(model, feeds)
        except RunError as error:
            raise VerdictError(NOT_RUN if "source" in kind else "failure of an inner value", str(error)) from error
        for feed, values in zip(feeds, runs, strict=True):
            if wrong := wrong_shapes(model, feed, values):
                raise VerdictError(kind, wrong[0])


def _rules_applied(item: dict[str, Any]) -> Counter[str]:
    steps = item["report"]["passes"] if "report" in item else []
    return sum((Counter(step["applied"]) for step in steps if step["applied"]), Counter())


def _check_report(item: dict[str, Any], may_refuse: bool = False) -> None:
    if item["state"] == "failed":
        unfit = may_refuse and re.search(r"\b(convert-opset|fit-target): ", item["message"])
        raise VerdictError(UNFIT if unfit else "refusal", item["message"])
    report = item["report"]
    if report["defects"]:
        raise VerdictError("false defect", report["defects"][0])
    if any("still firing" in note for step in report["passes"] for note in step["notes"]):
        raise VerdictError("rules undo each other", str(_rules_applied(item)))
