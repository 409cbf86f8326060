"""How fast the results load and run, with the runtime's default optimizations on."""

import statistics
import time
from collections.abc import Iterator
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
SOURCE, LLM = "plain-export", "ortopt llm"
LEVEL = 0.97  # A few percent are noise.
LONG_DECODE = "decode, 4,096 cached"


@dataclass(frozen=True)
class Workload:
    model: str
    steps: dict[str, Step]
    sizes: dict[str, int] = field(default_factory=dict)
    with_llm: bool = False


WORKLOADS = (
    Workload("minilm", {"128 tokens": Step(1, 128)}),
    Workload("resnet-50", {"one image": Step(1, 1)}, {"num_channels": 3, "height": 224, "width": 224}),
    Workload("gpt2", {"prefill 128": Step(1, 128), "decode, 512 cached": Step(1, 1, past=512)}),
    Workload("smollm2", {"prefill 128": Step(1, 128), LONG_DECODE: Step(1, 1, past=4096)}, with_llm=True),
)


def _time_models(models: dict[str, Path], feeds: list[Arrays]) -> dict[str, list[float]]:
    """Returns, for each model, the seconds to load it and then the median seconds for each feed."""
    sessions, seconds = {}, {}
    for name, model in models.items():
        model.read_bytes()  # Loading is timed from the page cache.
        start = time.perf_counter()
        sessions[name] = open_session(model, optimize=True)
        seconds[name] = [time.perf_counter() - start]
    for feed in feeds:
        steps = {
            name: bind_shared_cache(session, feed) if name == LLM else partial(session.run, None, feed)
            for name, session in sessions.items()
        }
        runs: dict[str, list[float]] = {name: [] for name in models}
        while any(len(times) <= MIN_ROUNDS or sum(times[1:]) < MIN_SECONDS for times in runs.values()):
            for name, step in steps.items():  # In turns, so that a drift in the machine's speed hits all alike.
                start = time.perf_counter()
                step()
                runs[name].append(time.perf_counter() - start)
        for name in models:
            seconds[name].append(statistics.median(runs[name][1:]))  # The first run allocates.
    return seconds


def _figures(workload: Workload, seconds: dict[str, list[float]]) -> Iterator[Figure]:
    def figure(work: str, column: int, own: str, others: list[str], goal: float) -> Figure:
        ours, best = seconds[own][column], min(others, key=lambda name: seconds[name][column])
        theirs = seconds[best][column]
        on = f"{workload.model}, {list(workload.steps)[column - 1]}" if column else workload.model
        return Figure(work, on, duration(ours), f"{best} {duration(theirs)}", theirs / ours, goal)

    others = [name for name in seconds if name not in ("ortopt", LLM)]
    for column, step in enumerate(workload.steps, 1):
        yield figure("running the result", column, "ortopt", others, 1.5 if step == LONG_DECODE else LEVEL)
        if step == LONG_DECODE:
            yield figure("running `llm`", column, LLM, others, 2)
    if any(step.past for step in workload.steps.values()):
        yield figure("loading the result", 0, "ortopt", [SOURCE], 2)


def _compare(workload: Workload, settings: Settings) -> Iterator[Figure]:
    case = fetch(workload.model)
    results = {"ortopt": ortopt_result(case, settings.scratch / "latency.onnx")}
    if workload.with_llm:
        results[LLM] = llm_result(case, settings.scratch / "llm.onnx")
    results[SOURCE] = Result(case.model, "")
    results |= {peer: peer_result(peer, case) for peer in (*OPTIMIZERS, "onnxscript-for-ort")}
    progress(f"running {case.name}")
    feeds = feeds_from_declarations(case.model, list(workload.steps.values()), workload.sizes)
    seconds = _time_models({name: result.model for name, result in results.items() if not result.fault}, feeds)

    def cells(name: str) -> list[str]:
        if name not in seconds:
            return [results[name].fault]
        if name == "ortopt" or "ortopt" not in seconds:
            return [f"{1000 * own:.1f}" for own in seconds[name]]
        pairs = zip(seconds[name], seconds["ortopt"], strict=True)
        return [f"{1000 * own:.1f} ({ratio(own / ours)})" for own, ours in pairs]

    rows = [[name, *cells(name)] for name in results]
    print_table(f"Milliseconds on the runtime: {case.name}", ["result of", "load", *workload.steps], rows)
    return _figures(workload, seconds)


def run_latency(settings: Settings) -> Iterator[Figure]:
    """load and run times of the results, beside the plain export's and the peers'"""
    for workload in WORKLOADS[:1] if settings.small else WORKLOADS:
        yield from _compare(workload, settings)
