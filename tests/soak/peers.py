"""Lets the same oracle judge other optimizers, on the newest runtime alone."""

import contextlib
import json
import select
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.peers import OPTIMIZERS
from models.runtime import Runtime
from tests.e2e.harness import ROOT
from tests.soak.oracle import RIGHT, Source, VerdictError
from tests.soak.run import Setup, Worker

PYTHON = ROOT / ".venv-bench" / "bin" / "python"
TIMEOUT_SECONDS = 60
OUTCOMES = (RIGHT, "wrong result", "failure", "input dropped", "error", "crash or hang")

# Answers each line of paths on a copy of its standard output, to which the peers print as they like.
SERVER = """
import json, os, sys
from pathlib import Path
from bench.peers import PEERS
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
for line in sys.stdin:
    try:
        PEERS[sys.argv[1]].run(*map(Path, json.loads(line)))
        print("done", file=answers)
    except Exception:
        print("error", file=answers)
"""


class Peer:
    """An optimizer in a process that stays warm, and starts again after an error."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._child: subprocess.Popen[str] | None = None

    def optimize(self, source: Path, result: Path) -> str:
        """Returns "done", "error" or "crash or hang"."""
        if not self._child:
            pipe, command = subprocess.PIPE, [str(PYTHON), "-c", SERVER, self.name]
            self._child = subprocess.Popen(
                command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
            )
        assert self._child.stdin and self._child.stdout
        print(json.dumps([str(source), str(result)]), file=self._child.stdin, flush=True)
        ready, _, _ = select.select([self._child.stdout], [], [], TIMEOUT_SECONDS)
        answer = self._child.stdout.readline().strip() if ready else ""
        if answer != "done":
            self.close()  # An exception can leave it in a state that spoils the next models.
        return answer or "crash or hang"

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None


def _outcome(peer: Peer, source: Source, runtime: Runtime) -> str:
    result = source.path.with_name(f"{peer.name}.onnx")
    if (answer := peer.optimize(source.path, result)) != "done":
        return answer
    try:
        source.judge(result, runtime)
    except VerdictError as error:
        if "Invalid input name" in error.verdict.detail:
            return "input dropped"
        return next(outcome for outcome in OUTCOMES if error.verdict.kind.startswith(outcome))
    return RIGHT


def _outcomes(setup: Setup, seeds: range) -> Iterator[tuple[int, str, str]]:
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(Worker()))
        checker = stack.enter_context(contextlib.closing(setup.checker(Runtime())))
        peers = [stack.enter_context(contextlib.closing(Peer(name))) for name in OPTIMIZERS]
        for seed in seeds:
            if not (case := worker.generate(seed)):
                continue
            checker.save([case[0]])
            checker.path("source", 0).with_name("case.json").write_text("{}")  # No hints about the architecture.
            with contextlib.suppress(VerdictError):  # The source does not run.
                source = checker.source(0, case)
                yield from ((seed, peer.name, _outcome(peer, source, checker.newest)) for peer in peers)


def check_peers(setup: Setup, seeds: range) -> None:
    """Prints a line for each result that is not right, and then a table."""
    counts: Counter[tuple[str, str]] = Counter()
    for seed, name, outcome in _outcomes(setup, seeds):
        counts[name, outcome] += 1
        if outcome != RIGHT:
            print(f"seed {seed}: {name}: {outcome}", flush=True)
    rows = [[name, *(str(counts[name, outcome]) for outcome in OUTCOMES)] for name in OPTIMIZERS]
    for row in (["tool", *OUTCOMES], ["---"] * (1 + len(OUTCOMES)), *rows):
        print(f"| {' | '.join(row)} |")
