"""Runs the fuzzers that `make fuzz` builds, each until its time is up or it finds a fault."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tests.fuzz.seeds import MAX_BYTES, ROOT, SEEDS, pipeline_dictionary

BUILD = ROOT / "build" / "address"


def make_corpus(name: str) -> Path:
    """The corpus starts from the seeds, and keeps what each run adds."""
    corpus = BUILD / "corpus" / name
    if not corpus.exists():
        staged = corpus.with_suffix(".new")
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        for index, seed in enumerate(SEEDS[name]()):
            if len(seed) <= MAX_BYTES[name]:
                (staged / f"seed-{index}").write_bytes(seed)
        staged.rename(corpus)
    return corpus


def fuzz(name: str, minutes: float) -> bool:
    findings = BUILD / "findings"
    findings.mkdir(exist_ok=True)
    flags = {
        "max_total_time": max(round(minutes * 60), 1),
        "max_len": MAX_BYTES[name],
        "timeout": 20,
        "rss_limit_mb": 4096,
        "malloc_limit_mb": 1024,
        # With this much code, tracking rare features and hit counts would take most of the time.
        "entropic": 0,
        "use_counters": 0,
        "print_final_stats": 1,
        "artifact_prefix": findings / f"{name}-",
    }
    if name == "pipeline":
        flags["dict"] = BUILD / "pipeline.dict"
        (BUILD / "pipeline.dict").write_text(pipeline_dictionary())
    command = [str(BUILD / "bin" / f"{name}_fuzzer"), *(f"-{flag}={value}" for flag, value in flags.items())]
    return subprocess.run([*command, make_corpus(name)], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("fuzzer", nargs="?", choices=list(SEEDS), help="by default all, one after another")
    parser.add_argument("--minutes", type=float, default=30, help="for each fuzzer")
    options = parser.parse_args()
    failed = [name for name in SEEDS if options.fuzzer in (None, name) and not fuzz(name, options.minutes)]
    for name in failed:
        print(f"The {name} fuzzer found a fault. Its input is in {BUILD / 'findings'}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
