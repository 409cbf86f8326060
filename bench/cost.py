"""What optimizing costs: time and memory of whole processes."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from bench.goals import Figure
from bench.measure import COST_HEADERS, Cost, best_of, cost_cells, cost_rows, cp, measure, ortopt, ortopt_command, peer
from bench.peers import OPTIMIZERS
from bench.report import duration, print_table, progress, ratio, size
from bench.results import find_fault, ortopt_result
from bench.settings import ORTOPT, Settings
from models.case import Case, count_operators
from models.catalog import fetch
from models.synthetic import NODES_PER_LAYER, write_decoder

PRECISIONS = ("fp16", "int8", "int4")
REAL = ("gpt2", "bert-base", "whisper-small-encoder", "resnet-50", "kokoro", "dinov2-small", "wav2vec2-base")
NEAR_COPY = 1 / 1.3
MAX_TENFOLD_GROWTH = 12
MAX_VALIDATION_SHARE = 0.15


@contextmanager
def decoder(settings: Settings, layers: int, hidden: int, inline: bool = False) -> Iterator[Case]:
    progress(f"writing a decoder with {layers} layers of width {hidden}")
    case = write_decoder(settings.scratch / f"decoder-{layers}-{hidden}-{inline}", layers, hidden, inline)
    yield case
    shutil.rmtree(case.folder)


def nodes_decoder(settings: Settings, nodes: int) -> AbstractContextManager[Case]:
    return decoder(settings, round(nodes / (20 if settings.small else 1) / NODES_PER_LAYER), 16, inline=True)


def width(settings: Settings, hidden: int) -> int:
    return hidden // 16 if settings.small else hidden


def _bytes(case: Case) -> str:
    return size(sum(file.stat().st_size for file in case.files()))


def _compare(
    title: str, case: Case, peers: Sequence[str], settings: Settings, note: str = "", runs: int = 7
) -> dict[str, Cost]:
    tools = {"ortopt": ortopt(case, min_runs=runs), "cp": cp(case, runs)}
    tools |= {name: peer(name, case, settings) for name in peers}
    costs = measure(tools, settings)
    print_table(title, COST_HEADERS, cost_rows(costs), note)
    return costs


def _time_figure(work: str, on: str, ours: Cost, name: str, theirs: Cost, goal: float) -> Figure:
    beside = f"{name} {duration(theirs.seconds)}"
    return Figure(work, on, duration(ours.seconds), beside, 0 if ours.failure else theirs.seconds / ours.seconds, goal)


def _time_beside_peers(on: str, costs: dict[str, Cost], goal: float) -> Figure:
    return _time_figure("time", on, costs["ortopt"], *best_of(costs, lambda cost: cost.seconds), goal)


def _time_beside_copy(on: str, costs: dict[str, Cost]) -> Figure:
    return _time_figure("time", on, costs["ortopt"], "cp", costs["cp"], NEAR_COPY)


def _memory(on: str, costs: dict[str, Cost], goal: float) -> Figure:
    ours, (name, theirs) = costs["ortopt"].peak_bytes, best_of(costs, lambda cost: cost.peak_bytes)
    return Figure("memory", on, size(ours), f"{name} {size(theirs.peak_bytes)}", theirs.peak_bytes / ours, goal)


def _growth(what: str, small: Cost, large: Cost) -> Figure:
    growth, limit = large.seconds / small.seconds, f"limit {MAX_TENFOLD_GROWTH}x"
    return Figure("ten times the size", what, f"{ratio(growth)} the time", limit, MAX_TENFOLD_GROWTH / growth, 1)


def _validation(on: str, case: Case, settings: Settings) -> Figure:
    """As a share of the passes' own time, since reading and writing would flatter it."""
    result = settings.scratch / "validated.onnx"
    done = subprocess.run([ORTOPT, case.model, "-o", result, "--json"], capture_output=True, check=True)
    result.unlink()
    passes = json.loads(done.stdout)["passes"]
    share = sum(step["validation_seconds"] for step in passes) / sum(step["seconds"] for step in passes)
    return Figure(
        "validation", on, f"{share:.1%}", f"limit {MAX_VALIDATION_SHARE:.0%}", MAX_VALIDATION_SHARE / share, 1
    )


def run_real(settings: Settings) -> Iterator[Figure]:
    """time and memory on real models"""
    for name in ("whisper-tiny-encoder",) if settings.small else REAL:
        case = fetch(name)
        on = f"{name}, {_bytes(case)}"
        costs = _compare(on, case, OPTIMIZERS, settings)
        # No optimizer can be much faster than a copy.
        beside_peers, beside_copy = _time_beside_peers(on, costs, 10), _time_beside_copy(on, costs)
        yield beside_copy if beside_peers.margin() < 1 <= beside_copy.margin() else beside_peers
        yield _memory(on, costs, 10)


def _check_rescue(single_file: Case, twin: Case, settings: Settings) -> str:
    folder = settings.scratch / "rescued"
    folder.mkdir()
    result = ortopt_result(single_file, folder / "result.onnx", check=False)
    fault = result.fault or find_fault(twin, result.model)
    shutil.rmtree(folder)
    return f"Checked against the same model with external data: {fault or 'the outputs are equal'}."


def _compare_commands(large: Case, twin: Case, settings: Settings) -> None:
    """`twin` has the same graph with small weights."""
    rows = []
    for command in ("check", "inspect"):
        costs = measure({_bytes(case): ortopt_command(command, case) for case in (twin, large)}, settings)
        rows += [[f"{command}, {name}", *cost_cells(cost, costs[_bytes(twin)])] for name, cost in costs.items()]
    print_table("Reading only the graph", ("command", "seconds", "/ small", "peak memory", "/ small"), rows)


def run_large(settings: Settings) -> Iterator[Figure]:
    """time and memory on 0.27, 2.7 and 13 GB, beside cp (needs 27 GB of disk)"""
    hidden = width(settings, 2048)
    with decoder(settings, 13, hidden) as case, decoder(settings, 13, hidden, inline=True) as single_file:
        on = f"{_bytes(case)} of external data"
        costs = _compare(on, case, ("ort-offline", "onnxscript"), settings)  # The others hold several copies.
        yield from (_time_beside_copy(on, costs), _memory(on, costs, 2))
        on, note = f"one file of {_bytes(single_file)}", _check_rescue(single_file, case, settings)
        yield _time_beside_copy(on, _compare(on, single_file, (), settings, note))
    # Both fit in the page cache. Beyond that the disk sets the pace, for a copy too.
    with decoder(settings, 13, width(settings, 640)) as case:
        yield _growth(
            "bytes", _compare(f"{_bytes(case)} of external data", case, (), settings)["ortopt"], costs["ortopt"]
        )
    with decoder(settings, 16, 2 * hidden) as case, decoder(settings, 16, 64) as twin:
        on = f"{_bytes(case)} of external data"
        yield _time_beside_copy(on, _compare(on, case, (), settings, runs=3))
        _compare_commands(case, twin, settings)


def run_nodes(settings: Settings) -> Iterator[Figure]:
    """time and memory on 10,000 and 100,000 nodes"""
    with nodes_decoder(settings, 10_000) as generated:
        for kind, case in {"exported": fetch("deep-llama"), "generated": generated}.items():
            on = f"{count_operators(case.model).total():,} nodes, {kind}"
            costs = _compare(on, case, OPTIMIZERS, settings)
            yield from (_time_beside_peers(on, costs, 20), _validation(on, case, settings))
    # No tool is faster than linear, so the others cannot finish.
    contenders = [name for name in OPTIMIZERS if 10 * costs[name].seconds < settings.limit_seconds]
    with nodes_decoder(settings, 100_000) as case:
        on = f"{count_operators(case.model).total():,} nodes, generated"
        larger = _compare(on, case, contenders, settings)
        yield from (_time_beside_peers(on, larger, 10), _growth("nodes", costs["ortopt"], larger["ortopt"]))


def run_precision(settings: Settings) -> Iterator[Figure]:
    """time and memory of fp16, int8 and int4 on 1 GB, beside the runtime's tools"""
    hidden, rows = width(settings, 2048), []
    with decoder(settings, 5, hidden, inline=True) as case:
        for name in PRECISIONS:
            tools = {
                f"ortopt {name}": ortopt(case, "--pipeline", name),
                f"ort-{name}": peer(f"ort-{name}", case, settings),
            }
            costs = measure(tools, settings)
            rows += [[tool, *cost_cells(cost, costs[f"ortopt {name}"])] for tool, cost in costs.items()]
            yield _time_figure(name, _bytes(case), costs[f"ortopt {name}"], f"ort-{name}", costs[f"ort-{name}"], 5)
        print_table(f"Lower precision, one file of {_bytes(case)}", COST_HEADERS, rows)
