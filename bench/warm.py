"""What optimizing costs once the imports are paid: calls within one process."""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.cost import nodes_decoder
from bench.goals import Figure
from bench.measure import ENOUGH_SECONDS, MAX_RUNS, measure, ortopt
from bench.peers import PEERS
from bench.report import duration, print_table, progress, ratio
from bench.settings import TINY, WARM_CALL, Settings
from models.catalog import fetch

# The other two need minutes for 10,000 nodes, and a call cannot be stopped.
WARM_PEERS = ("ort-offline", "onnxsim", "onnxslim")

Optimizer = Callable[[Path, Path], object]


def _warm_seconds(optimize: Optimizer, source: Path, result: Path) -> float:
    runs: list[float] = []
    with contextlib.redirect_stdout(None):
        optimize(TINY, result)  # Imports, and whatever else only a first call does.
        while len(runs) < MAX_RUNS and sum(runs) < ENOUGH_SECONDS:
            result.unlink()
            os.sync()
            start = time.perf_counter()
            optimize(source, result)
            runs.append(time.perf_counter() - start)
    return statistics.median(runs)


def _cpp_seconds(source: Path, result: Path) -> float:
    done = subprocess.run([WARM_CALL, source, result, str(1 + MAX_RUNS)], capture_output=True, check=True)
    return statistics.median(map(float, done.stdout.split()[1:]))


def run_warm(settings: Settings) -> Iterator[Figure]:
    """calls within one Python or C++ process, so that no import is timed"""
    from ortopt import optimize

    result = settings.scratch / "warm.onnx"
    time_call = partial(_warm_seconds, result=result)
    with nodes_decoder(settings, 10_000) as generated:
        large = {"exported": fetch("deep-llama").model, "generated": generated.model}
        for on, source, goal in ((TINY.stem, TINY, 2), *((f"10,000 nodes, {kind}", large[kind], 20) for kind in large)):
            progress(f"calling on {on}")
            ours = {"Python": time_call(optimize, source), "C++": _cpp_seconds(source, result)}
            theirs = {name: time_call(PEERS[name].run, source) for name in WARM_PEERS}
            rows = [[name, duration(own), ratio(own / ours["Python"])] for name, own in (ours | theirs).items()]
            print_table(f"A warm call on {on}", ("tool", "time", "/ Python"), rows)
            best = min(theirs, key=lambda name: theirs[name])
            for interface, own in ours.items():
                beside = f"{best} {duration(theirs[best])}"
                yield Figure("a warm call", f"{on}, {interface}", duration(own), beside, theirs[best] / own, goal)

    case = fetch("minilm" if settings.small else "gpt2")
    command, call = measure({"ortopt": ortopt(case)}, settings)["ortopt"], time_call(optimize, case.model)
    if not command.failure:
        print(
            f"On {case.name}, the Python call takes {call:.3g} s, {ratio(call / command.seconds)} the command's time.\n"
        )
