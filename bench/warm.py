"""What optimizing costs once the imports are paid: calls within one Python process."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.measure import ENOUGH_SECONDS, MAX_RUNS, measure, ortopt
from bench.peers import PEERS
from bench.report import print_table, progress, ratio
from bench.settings import TINY, Settings
from models.catalog import fetch
from models.synthetic import NODES_PER_LAYER, write_decoder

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


def run_warm(settings: Settings) -> None:
    """calls within one Python process, so that no import is timed"""
    from ortopt import optimize

    time_call = partial(_warm_seconds, result=settings.scratch / "warm.onnx")
    nodes = 500 if settings.small else 10_000
    many_nodes = write_decoder(settings.scratch / "nodes", round(nodes / NODES_PER_LAYER), 16, inline=True).model
    ours = [time_call(optimize, source) for source in (TINY, many_nodes)]
    rows = [["ortopt", *(f"{1000 * seconds:.1f}" for seconds in ours)]]
    for name in WARM_PEERS:
        progress(f"calling {name}")
        theirs = [time_call(PEERS[name].run, source) for source in (TINY, many_nodes)]
        rows.append([name, *(f"{1000 * own:.1f} ({ratio(own / our)})" for own, our in zip(theirs, ours, strict=True))])
    print_table("Milliseconds for a warm call", ("tool", TINY.stem, f"{nodes:,} nodes"), rows)

    case = fetch("minilm" if settings.small else "gpt2")
    command, call = measure({"ortopt": ortopt(case)}, settings)["ortopt"], time_call(optimize, case.model)
    if not command.failure:
        print(
            f"On {case.name}, the Python call takes {call:.3g} s, {ratio(call / command.seconds)} the command's time.\n"
        )
