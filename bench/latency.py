"""How fast the results load and run, with the runtime's default optimizations on."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.generation import bind_shared_cache, llm_result
from bench.goals import Figure
from bench.peers import OPTIMIZERS
from bench.report import duration, print_table, progress, ratio
from bench.results import Result, ortopt_result, peer_result
from bench.settings import Settings
from models.case import Arrays
from models.catalog import fetch
from models.feeds import Step, feeds_from_declarations
from models.runtime import open_session

# Nine short runs cannot tell a few percent apart, so they go on until each model has run this long.
MIN_ROUNDS, MIN_SECONDS = 9, 1.0
LOADS = 5
SOURCE, LLM = "plain-export", "ortopt llm"
LEVEL = 0.97  # A few percent are noise.
LONG_DECODE = "decode, 4,096 cached"


@dataclass(frozen=True)
class Workload:
    model: str
    steps: dict[str, Step]
    sizes: dict[str, int] = field(default_factory=dict)
    with_llm: bool = False
    threads: int = 1  # 0 leaves it to the runtime, which takes one for each core.


WORKLOADS = (
    Workload("minilm", {"128 tokens": Step(1, 128)}),
    Workload("resnet-50", {"one image": Step(1, 1)}, {"num_channels": 3, "height": 224, "width": 224}),
    Workload("gpt2", {"prefill 128": Step(1, 128), "decode, 512 cached": Step(1, 1, past=512)}),
    Workload("smollm2", {"prefill 128": Step(1, 128), LONG_DECODE: Step(1, 1, past=4096)}, with_llm=True),
    Workload("smollm2", {f"{LONG_DECODE}, all cores": Step(1, 1, past=4096)}, with_llm=True, threads=0),
)


def time_in_turns(steps: dict[str, Callable[[], object]], rounds: int = MIN_ROUNDS) -> dict[str, float]:
    """The median seconds of each. They take turns, so that a drift in the machine's speed hits all alike."""
    runs: dict[str, list[float]] = {name: [] for name in steps}
    while any(len(times) <= rounds or sum(times[1:]) < MIN_SECONDS for times in runs.values()):
        for name, step in steps.items():
            start = time.perf_counter()
            result = step()
            runs[name].append(time.perf_counter() - start)
            del result  # Freeing it is not part of the step.
    return {name: statistics.median(times[1:]) for name, times in runs.items()}  # The first run fills caches.


def _time_models(models: dict[str, Path], feeds: list[Arrays], threads: int) -> dict[str, list[float]]:
    """Returns, for each model, the seconds for each feed."""
    sessions = {name: open_session(model, optimize=True, threads=threads) for name, model in models.items()}
    columns = [
        time_in_turns(
            {
                name: bind_shared_cache(session, feed) if name == LLM else partial(session.run, None, feed)
                for name, session in sessions.items()
            }
        )
        for feed in feeds
    ]
    return {name: [column[name] for column in columns] for name in models}


def _figure(work: str, on: str, seconds: dict[str, float], own: str, goal: float) -> Figure:
    best = min(seconds.keys() - {"ortopt", LLM}, key=seconds.__getitem__)
    return Figure(
        work, on, duration(seconds[own]), f"{best} {duration(seconds[best])}", seconds[best] / seconds[own], goal
    )


def _figures(workload: Workload, seconds: dict[str, list[float]]) -> Iterator[Figure]:
    for column, step in enumerate(workload.steps):
        on, times = f"{workload.model}, {step}", {name: row[column] for name, row in seconds.items()}
        yield _figure("running the result", on, times, "ortopt", 1.5 if step.startswith(LONG_DECODE) else LEVEL)
        if step.startswith(LONG_DECODE):
            yield _figure("running `llm`", on, times, LLM, 2)


def _loading(name: str, results: dict[str, Result]) -> Figure:
    loads = {tool: partial(open_session, results[tool].model, optimize=True) for tool in ("ortopt", SOURCE)}
    return _figure("loading the result", name, time_in_turns(dict(loads), LOADS), "ortopt", 2)


def _compare(workload: Workload, settings: Settings) -> Iterator[Figure]:
    case = fetch(workload.model)
    results = {"ortopt": ortopt_result(case, settings.scratch / "latency.onnx")}
    if workload.with_llm:
        results[LLM] = llm_result(case, settings.scratch / "llm.onnx")
    results[SOURCE] = Result(case.model, "")
    results |= {peer: peer_result(peer, case) for peer in (*OPTIMIZERS, "onnxscript-for-ort")}
    progress(f"running {case.name}")
    feeds = feeds_from_declarations(case.model, list(workload.steps.values()), workload.sizes)
    seconds = _time_models(
        {name: result.model for name, result in results.items() if not result.fault}, feeds, workload.threads
    )

    def cells(name: str) -> list[str]:
        if name not in seconds:
            return [results[name].fault]
        if name == "ortopt" or "ortopt" not in seconds:
            return [f"{1000 * own:.1f}" for own in seconds[name]]
        pairs = zip(seconds[name], seconds["ortopt"], strict=True)
        return [f"{1000 * own:.1f} ({ratio(own / ours)})" for own, ours in pairs]

    rows = [[name, *cells(name)] for name in results]
    print_table(f"Milliseconds on the runtime: {case.name}", ["result of", *workload.steps], rows)
    yield from _figures(workload, seconds)
    if workload.threads == 1 and any(step.past for step in workload.steps.values()):
        yield _loading(case.name, results)


def run_latency(settings: Settings) -> Iterator[Figure]:
    """load and run times of the results, beside the plain export's and the peers'"""
    for workload in WORKLOADS[:1] if settings.small else WORKLOADS:
        yield from _compare(workload, settings)
