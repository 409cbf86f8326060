"""Measures ortopt beside the other optimizers, prints Markdown tables, and updates docs/performance.md."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.accuracy import run_accuracy
from bench.batch import run_batch
from bench.cost import run_large, run_nodes, run_precision, run_real
from bench.counts import run_counts
from bench.everything import run_everything
from bench.goals import HEADERS, Figure, write_page
from bench.latency import run_latency
from bench.report import describe_machine, print_table, progress
from bench.settings import ROOT, Settings
from bench.warm import run_warm

SUITES: dict[str, Callable[[Settings], Iterable[Figure] | None]] = {
    "real": run_real,
    "large": run_large,
    "nodes": run_nodes,
    "warm": run_warm,
    "precision": run_precision,
    "latency": run_latency,
    "batch": run_batch,
    "everything": run_everything,
    "counts": run_counts,
    "accuracy": run_accuracy,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:10} {run.__doc__}" for name, run in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=list(SUITES), help="default: all")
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
    machine, figures = describe_machine(), list[Figure]()
    print(machine, end="\n\n")
    for name in arguments.suites:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.scratch.resolve()) as scratch:
            figures += SUITES[name](Settings(Path(scratch), arguments.small, arguments.limit, arguments.cases)) or ()
        progress(f"{name} took {time.perf_counter() - start:.0f} s")
        if figures and not arguments.small:
            write_page(figures, machine)
    if figures:
        print_table("Goals", HEADERS, [figure.cells() for figure in figures])


if __name__ == "__main__":
    main()
