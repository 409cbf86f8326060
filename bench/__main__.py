"""Measures ortopt beside the other optimizers, and prints Markdown tables. docs/performance.md gives the method."""

import argparse
import tempfile
import time
from pathlib import Path

from bench.accuracy import run_accuracy
from bench.batch import run_batch
from bench.cost import run_gpt2, run_large, run_nodes, run_precision, run_real
from bench.counts import run_counts
from bench.latency import run_latency
from bench.report import print_machine, progress
from bench.settings import ROOT, Settings
from bench.warm import run_warm

SUITES = {
    "gpt2": run_gpt2,
    "large": run_large,
    "nodes": run_nodes,
    "counts": run_counts,
    "latency": run_latency,
    "precision": run_precision,
    "accuracy": run_accuracy,
    "warm": run_warm,
    "batch": run_batch,
    "real": run_real,
}
DEFAULT_SUITES = [name for name in SUITES if name not in ("warm", "real")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:10} {run.__doc__}" for name, run in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", default=DEFAULT_SUITES, help="default: all but warm and real"
    )
    parser.add_argument("--cases", type=Path, action="append", default=[], help="a folder of cases for counts")
    parser.add_argument("--limit", type=float, default=60, help="seconds for a timed run of a peer (default: 60)")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build", help="where to write (default: build)")
    parser.add_argument("--small", action="store_true", help="small models, to check that the benchmark works")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called '{name}'; choose from {', '.join(SUITES)}")
    for folder in arguments.cases:
        if not any(folder.rglob("case.json")):
            parser.error(f"{folder} holds no case.json; models/export_tiny.py writes cases")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print_machine()
    for name in arguments.suites:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.scratch.resolve()) as scratch:
            SUITES[name](Settings(Path(scratch), arguments.small, arguments.limit, arguments.cases))
        progress(f"{name} took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
