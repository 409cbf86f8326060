"""Times whole processes side by side."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import peers
from bench.report import progress, ratio, size
from bench.settings import ORTOPT, TOOLS, Settings
from models.case import Case

OWN_LIMIT_SECONDS = 600
MAX_RUNS = 9
# A tool is run again until it has used this much time, so slow ones, whose times vary least, run once.
ENOUGH_SECONDS = 4
# A virtual machine gives idle memory back to its host, and getting it again can double a short run. So a tool that is
# faster than this runs twice in each turn, and the second run counts.
WARM_UP_SECONDS = 1
COST_HEADERS = ("tool", "seconds", "/ ortopt", "peak memory", "/ ortopt")

Command = list[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    failure: str = ""


@dataclass(frozen=True)
class Tool:
    command: Command  # Writes into the working directory.
    limit_seconds: float = OWN_LIMIT_SECONDS
    min_runs: int = 1


def ortopt(case: Case, *arguments: str, min_runs: int = 3) -> Tool:
    return Tool([ORTOPT, case.model, "-o", "result.onnx", "--quiet", *arguments], min_runs=min_runs)


def ortopt_command(command: str, case: Case) -> Tool:
    return Tool([ORTOPT, command, case.model], min_runs=3)


def cp(case: Case, min_runs: int = 3) -> Tool:
    return Tool(["cp", "--reflink=never", *case.files(), "."], min_runs=min_runs)


def peer(name: str, case: Case, settings: Settings) -> Tool:
    result = settings.scratch / "timed" / "result.onnx"
    return Tool([sys.executable, peers.__file__, name, case.model, result], settings.limit_seconds)


def _run_once(tool: Tool, scratch: Path, with_memory: bool) -> Cost:
    folder, peak = scratch / "timed", scratch / "peak.txt"
    folder.mkdir()
    os.sync()  # Otherwise this run pays for writing out what the last one left in the page cache.
    # A child of this process would report our own peak as its least; GNU time is small.
    meter: Command = [TOOLS / "time", "--quiet", "--format=%M", f"--output={peak}"] if with_memory else []
    start = time.perf_counter()
    child = subprocess.Popen(
        meter + tool.command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0
    )
    # `timeout` as a command or as an argument would add a millisecond or two to each run.
    limit = threading.Timer(tool.limit_seconds, os.killpg, (child.pid, signal.SIGKILL))
    limit.start()
    try:
        errors = child.communicate()[1].decode(errors="replace")
        seconds = time.perf_counter() - start
    finally:
        limit.cancel()
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
    shutil.rmtree(folder)
    if seconds >= tool.limit_seconds:
        return Cost(seconds, 0, f"over {tool.limit_seconds:g}")
    if child.returncode:
        progress(f"exit status {child.returncode}: {errors.strip()[-300:]}")
        return Cost(seconds, 0, "fails")
    return Cost(seconds, 1024 * int(peak.read_text()) if with_memory else 0)


def _take_turn(tool: Tool, scratch: Path, with_memory: bool) -> Cost:
    first = _run_once(tool, scratch, with_memory)
    if first.failure or first.seconds >= WARM_UP_SECONDS:
        return first
    return replace(_run_once(tool, scratch, with_memory=False), peak_bytes=first.peak_bytes)


def _is_settled(tool: Tool, runs: list[Cost]) -> bool:
    enough = len(runs) >= tool.min_runs and sum(run.seconds for run in runs) >= ENOUGH_SECONDS
    return enough or any(run.failure for run in runs)


def measure(tools: dict[str, Tool], settings: Settings, max_runs: int = MAX_RUNS) -> dict[str, Cost]:
    """Runs the tools in turns, so that a drift in the machine's speed hits all alike. Gives the median time.

    Only the first run measures memory, since the meter takes a millisecond itself.
    """
    runs: dict[str, list[Cost]] = {name: [] for name in tools}
    for _ in range(max_runs):
        for name, tool in tools.items():
            if not _is_settled(tool, runs[name]):
                runs[name].append(_take_turn(tool, settings.scratch, with_memory=not runs[name]))
                progress(f"{name}: {runs[name][-1].seconds:.3f} s")
    return {
        name: Cost(statistics.median(c.seconds for c in costs), max(c.peak_bytes for c in costs), costs[-1].failure)
        for name, costs in runs.items()
    }


def best_of(costs: dict[str, Cost], key: Callable[[Cost], float]) -> tuple[str, Cost]:
    """The peer that did best."""
    finished = {name: cost for name, cost in costs.items() if name in peers.PEERS and not cost.failure}
    return min(finished.items(), key=lambda entry: key(entry[1]))


def cost_cells(cost: Cost, ours: Cost) -> list[str]:
    if cost.failure:
        return [cost.failure, "", "", ""]
    ratios = (
        ["", ""] if ours.failure else [ratio(cost.seconds / ours.seconds), ratio(cost.peak_bytes / ours.peak_bytes)]
    )
    return [f"{cost.seconds:.3g}", ratios[0], size(cost.peak_bytes), ratios[1]]


def cost_rows(costs: dict[str, Cost]) -> list[Sequence[str]]:
    return [[name, *cost_cells(cost, costs["ortopt"])] for name, cost in costs.items()]
