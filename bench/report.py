"""Results go to stdout as Markdown, progress to stderr."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from bench.peers import PEERS


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    alignment = ["left", *["right"] * (len(headers) - 1)]
    table = tabulate(list(rows), headers, tablefmt="pipe", colalign=alignment, disable_numparse=True)
    print("\n\n".join(filter(None, (f"### {title}", table, note))), end="\n\n", flush=True)


def print_machine() -> None:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    packages = sorted({peer.package for peer in PEERS.values()})
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    print(f"Measured on {processor[0]}, {os.cpu_count()} cores, {size(memory_bytes)} of memory, with {versions}.\n")


def size(count_bytes: float) -> str:
    return f"{count_bytes / 1e9:.1f} GB" if count_bytes >= 1e9 else f"{count_bytes / 1e6:.0f} MB"


def ratio(value: float) -> str:
    return f"{value:.0f}x" if value >= 10 else f"{value:.2f}x"
