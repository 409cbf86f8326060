"""Optimizes generated graphs, and prints each fault with a small case that shows it."""

import argparse
import multiprocessing
import shlex
import sys
import tempfile
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from pathlib import Path

import onnx

from models.runtime import RunError
from tests.soak.generate import generate
from tests.soak.oracle import Checker, FindingError, UnfitError, choose_arguments
from tests.soak.shrink import Case, shrink


def describe(checker: Checker, case: Case, arguments: list[str]) -> str:
    try:
        checker.check(*case, arguments)
        finding = "it does not fail every time"
    except FindingError as error:
        finding = str(error)
    shapes = [{name: list(array.shape) for name, array in feed.items()} for feed in case[1]]
    lines = [finding, f"arguments: {shlex.join(arguments)}", f"rules: {dict(checker.applied)}", f"feeds: {shapes}"]
    return "\n".join([*lines, onnx.printer.to_text(case[0])])


def soak(checker: Checker, seeds: range, small: bool) -> tuple[Counter[str], Counter[str]]:
    """Returns how the seeds ended, and in how many each rule fired."""
    outcomes: Counter[str] = Counter()
    rules: Counter[str] = Counter()
    # Generating runs kernels on odd inputs, which can crash the runtime.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context)
    for seed in seeds:
        try:
            case = pool.submit(generate, seed).result()
            arguments = choose_arguments(seed)
            checker.check(*case, arguments)
            outcomes["right"] += 1
            rules.update(checker.applied.keys())
        except BrokenProcessPool:
            outcomes["not generated"] += 1
            pool = ProcessPoolExecutor(1, context)
        except UnfitError:
            outcomes["refused for an older opset or release"] += 1
        except RunError:
            outcomes["source does not run"] += 1
        except FindingError as finding:
            outcomes["faults"] += 1
            text = describe(checker, shrink(checker, case, arguments, finding.kind), arguments) if small else finding
            print(f"seed {seed}: {text}", flush=True)
    pool.shutdown()
    return outcomes, rules


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="the number of graphs")
    parser.add_argument("--no-shrink", action="store_true", help="print one line for each fault")
    parser.add_argument("--ortopt", type=Path, default=Checker.binary, help="the binary to test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(Checker(Path(folder), options.ortopt)) as checker:
        outcomes, rules = soak(checker, range(options.seed, options.seed + options.count), not options.no_shrink)
    fired = ", ".join(f"{name} {count}" for name, count in sorted(rules.items()))
    print(textwrap.fill(f"rules: {fired}", 120, break_on_hyphens=False))
    print(", ".join(f"{outcome}: {count}" for outcome, count in outcomes.items()))
    return 1 if outcomes["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
