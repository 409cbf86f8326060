"""Optimizes generated graphs, and prints each fault with a small case that shows it."""

import argparse
import json
import math
import shlex
import sys
import tempfile
import textwrap
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import onnx

from models.runtime import Runtime
from tests.e2e.harness import OLDEST, ORTOPT, ROOT
from tests.soak.builder import Case
from tests.soak.oracle import RIGHT, UNSETTLED, Checker, Verdict
from tests.soak.peers import check_peers
from tests.soak.run import Setup, soak
from tests.soak.shrink import shrink


def describe(checker: Checker, case: Case, arguments: list[str], found: Verdict) -> str:
    model, feeds = shrink(checker, case, arguments, found.kind)
    verdict = checker.check((model, feeds), arguments)
    shapes = [{name: list(array.shape) for name, array in feed.items()} for feed in feeds]
    finding = str(verdict) if verdict.kind == found.kind else f"{found} (not every time)"
    lines = [finding, f"arguments: {shlex.join(arguments)}", f"rules: {dict(verdict.applied)}", f"feeds: {shapes}"]
    return "\n".join([*lines, onnx.printer.to_text(model)])


def all_rules() -> set[str]:
    """Those that a pass's `skip` option can name."""

    def under_skip(schema: object) -> list[str]:
        if isinstance(schema, dict) and "skip" in schema:
            return schema["skip"]["items"]["enum"]
        parts = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []
        return [name for part in parts for name in under_skip(part)]

    return set(under_skip(json.loads((ROOT / "configs" / "pipeline.schema.json").read_text())))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="the number of graphs")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop early after this time")
    parser.add_argument("--no-shrink", action="store_true", help="print one line for each fault")
    parser.add_argument("--ortopt", type=Path, default=ORTOPT, help="the binary to test")
    parser.add_argument(
        "--runtime", action="append", metavar="1.N=PYTHON", help="an older release to run on, in place of 1.16.3"
    )
    parser.add_argument("--lossy", metavar="PRESET", help="run fp16, fp32, int8 or int4, and do not compare values")
    parser.add_argument("--peers", action="store_true", help="test other optimizers instead; needs .venv-bench")
    return parser.parse_args()


def check_ortopt(setup: Setup, seeds: range, minutes: float, small: bool) -> int:
    """Returns the number of faults."""
    outcomes = Counter({RIGHT: 0, "faults": 0})
    rules: Counter[str] = Counter()
    deadline = time.monotonic() + 60 * minutes
    with closing(setup.checker(Runtime())) as checker:
        for seed, verdict, case in soak(setup, seeds):
            outcomes["faults" if verdict.is_fault else verdict.kind] += 1
            rules.update(verdict.applied.keys())
            if verdict.is_fault:
                text = describe(checker, case, setup.arguments(seed), verdict) if small and case else verdict
                print(f"seed {seed}: {text}", flush=True)
            elif verdict.kind == UNSETTLED:
                print(f"seed {seed}: {verdict}", flush=True)
            if time.monotonic() > deadline:
                break
    fired = ", ".join(f"{name} {count}" for name, count in sorted(rules.items()))
    for line in (f"rules: {fired}", f"never fired: {', '.join(sorted(all_rules() - set(rules))) or 'none'}"):
        print(textwrap.fill(line, 120, break_on_hyphens=False))
    counts = ", ".join(f"{outcome}: {count}" for outcome, count in outcomes.items())
    print(f"{outcomes.total()} graphs from seed {seeds.start}; {counts}")
    return outcomes["faults"]


def main() -> int:
    options = parse_options()
    named = (text.removeprefix("1.").split("=", 1) for text in options.runtime or [f"1.16={OLDEST.python}"])
    seeds = range(options.seed, options.seed + options.count)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), options.ortopt, {int(minor): python for minor, python in named}, options.lossy)
        if options.peers:
            check_peers(setup, seeds)
            return 0
        return 1 if check_ortopt(setup, seeds, options.minutes, not options.no_shrink) else 0


if __name__ == "__main__":
    sys.exit(main())
