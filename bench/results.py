"""What each tool makes of a case, and whether that is right. Nothing here is timed, so peers' results are kept."""

import functools
import hashlib
import importlib.metadata
import json
import multiprocessing
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench import peers
from bench.report import progress
from bench.settings import ORTOPT
from models.case import Arrays, Case, count_operators
from models.catalog import CACHE
from models.runtime import RunError, Runtime, assert_close

PEER_LIMIT_SECONDS = 600

_runtime = Runtime()
# Each job is forked from a process that has imported the peers, which saves seconds and contains a crash.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__, "onnxsim", "onnxslim", "onnxscript.rewriter.ort_fusions"])


@dataclass(frozen=True)
class Result:
    model: Path
    fault: str  # Empty if the result is right.

    def nodes(self) -> int:
        return count_nodes(self.model)


def count_nodes(model: Path) -> int:
    """Without Constant nodes, which are only another place to keep an initializer."""
    operators = count_operators(model)
    return operators.total() - operators["Constant"]


@functools.lru_cache(maxsize=1)
def _expected_outputs(case: Case) -> list[Arrays]:
    return _runtime.run_all(case.model, [feed for feed, _ in case.feeds()])


def find_fault(case: Case, model: Path) -> str:
    feeds, expected = list(case.feeds()), _expected_outputs(case)
    try:
        outputs = _runtime.run_all(model, [feed for feed, _ in feeds])
        for got, want, (_, defined) in zip(outputs, expected, feeds, strict=True):
            assert_close(got, want, *case.tolerance(), defined)
    except RunError:
        return "does not run"
    except AssertionError:
        return "wrong"
    return ""


def _run_logged(peer: str, source: Path, result: Path) -> None:
    with result.with_name("log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(result.parent)  # Some peers leave files in the working directory.
    peers.PEERS[peer].run(source, result)


def _run_peer(peer: str, source: Path, result: Path) -> str:
    job = _processes.Process(target=_run_logged, args=(peer, source.resolve(), result))
    job.start()
    job.join(PEER_LIMIT_SECONDS)
    if job.is_alive():
        job.kill()
        return f"over {PEER_LIMIT_SECONDS} s"
    return "fails" if job.exitcode else ""


def peer_result(peer: str, case: Case, check: bool = True) -> Result:
    """`check` is off for a tool that is meant to change the outputs."""
    written = (case.folder / "case.json").stat().st_mtime
    key = f"{importlib.metadata.version(peers.PEERS[peer].package)} {case.model.resolve()} {written}"
    folder = CACHE / "peer-results" / peer / f"{case.name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    model, verdict = folder / "result.onnx", folder / "verdict.json"
    if not verdict.exists():
        progress(f"{peer} on {case.name}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fault = _run_peer(peer, case.model, model) or (find_fault(case, model) if check else "")
        verdict.write_text(json.dumps(fault))
    return Result(model, json.loads(verdict.read_text()))


def ortopt_result(case: Case, model: Path, *arguments: str, check: bool = True) -> Result:
    progress(f"ortopt {' '.join(arguments)} on {case.name}")
    if subprocess.run([ORTOPT, case.model, "-o", model, "--quiet", *arguments], stdout=subprocess.DEVNULL).returncode:
        return Result(model, "fails")
    return Result(model, find_fault(case, model) if check else "")
