"""Checks a range of seeds in a worker process, and finds out what killed it if it dies."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from models.runtime import Runtime
from tests.e2e.harness import OLDEST, ORTOPT
from tests.soak.builder import Case
from tests.soak.generate import generate
from tests.soak.oracle import NOT_GENERATED, Checker, LocalRuntime, Verdict, choose_arguments

# So many seeds in a row share their arguments, and go through ortopt together.
BATCH_SIZE = 20
WORKER_SECONDS = 600

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    folder: Path
    binary: Path = ORTOPT
    older: Mapping[int, Path | str] = field(default_factory=lambda: {16: OLDEST.python}, hash=False)
    lossy_preset: str | None = None

    def arguments(self, seed: int) -> list[str]:
        return choose_arguments(seed // BATCH_SIZE, self.lossy_preset)

    def checker(self, newest: Runtime) -> Checker:
        older = {minor: Runtime(python, f"1.{minor}") for minor, python in self.older.items()}
        return Checker(self.folder / "models", self.binary, newest, older, compares_values=not self.lossy_preset)


class Worker:
    """A process for work that can crash or hang. The call then raises BrokenProcessPool, and a new one starts."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._pool.submit(_with_alarm, function, *arguments).result()
        except BrokenProcessPool:
            self._pool = Worker()._pool
            raise

    def generate(self, seed: int) -> Case | None:
        """Generating runs kernels on odd inputs, which can crash the runtime."""
        try:
            return self.call(generate, seed)
        except BrokenProcessPool:
            return None

    def close(self) -> None:
        self._pool.shutdown()


def _with_alarm(function: Callable[..., T], *arguments: Any) -> T:
    signal.alarm(WORKER_SECONDS)
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


@cache
def _local_checker(setup: Setup) -> Checker:
    return setup.checker(LocalRuntime())


def _check_here(setup: Setup, seeds: list[int], arguments: list[str]) -> list[tuple[Verdict, Case | None]]:
    cases = [generate(seed) for seed in seeds]
    verdicts = _local_checker(setup).check_all(cases, arguments)
    return [(verdict, case if verdict.is_fault else None) for verdict, case in zip(verdicts, cases, strict=True)]


def _check_apart(worker: Worker, checker: Checker, seed: int, arguments: list[str]) -> tuple[Verdict, Case | None]:
    case = worker.generate(seed)
    return checker.check(case, arguments) if case else Verdict(NOT_GENERATED), case


def soak(setup: Setup, seeds: range) -> Iterator[tuple[int, Verdict, Case | None]]:
    """Yields each seed with its verdict, and for a fault with its case."""
    with closing(Worker()) as worker, closing(setup.checker(Runtime())) as checker:
        for _, group in groupby(seeds, lambda seed: seed // BATCH_SIZE):
            batch = list(group)
            arguments = setup.arguments(batch[0])
            try:
                results = worker.call(_check_here, setup, batch, arguments)
            except BrokenProcessPool:
                # With the runtime in a process of its own, its crash is the failure of one model.
                results = [_check_apart(worker, checker, seed, arguments) for seed in batch]
            yield from ((seed, *result) for seed, result in zip(batch, results, strict=True))
