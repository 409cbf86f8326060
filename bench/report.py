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


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    return tabulate(list(rows), headers, tablefmt="pipe", colalign=alignment, disable_numparse=True)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    print("\n\n".join(filter(None, (f"### {title}", markdown_table(headers, rows), note))), end="\n\n", flush=True)


def describe_machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    packages = sorted({peer.package for peer in PEERS.values()})
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    return f"Measured on {processor[0]}, {os.cpu_count()} cores, {size(memory_bytes)} of memory, with {versions}."


def size(count_bytes: float) -> str:
    return f"{count_bytes / 1e9:.1f} GB" if count_bytes >= 1e9 else f"{count_bytes / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def ratio(value: float) -> str:
    return f"{value:.0f}x" if value >= 100 else f"{value:.3g}x" if value >= 1 else f"{value:.2f}x"
