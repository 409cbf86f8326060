"""What optimizing costs: time and memory of whole processes."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bench.measure import COST_HEADERS, Cost, cost_cells, cost_rows, cp, measure, ortopt, ortopt_command, peer
from bench.peers import OPTIMIZERS
from bench.report import print_table, progress, ratio, size
from bench.results import find_fault, ortopt_result
from bench.settings import Settings
from models.case import Case, count_operators
from models.catalog import fetch
from models.synthetic import NODES_PER_LAYER, write_decoder

PRECISIONS = ("fp16", "int8", "int4")


@contextmanager
def _decoder(settings: Settings, layers: int, hidden: int, inline: bool = False) -> Iterator[Case]:
    progress(f"writing a decoder with {layers} layers of width {hidden}")
    case = write_decoder(settings.scratch / f"decoder-{layers}-{hidden}-{inline}", layers, hidden, inline)
    yield case
    shutil.rmtree(case.folder)


def _width(settings: Settings, hidden: int) -> int:
    return hidden // 16 if settings.small else hidden


def _bytes(case: Case) -> str:
    return size(sum(file.stat().st_size for file in case.files()))


def _compare(title: str, case: Case, peers: Sequence[str], settings: Settings, note: str = "") -> dict[str, Cost]:
    tools = {"ortopt": ortopt(case), "cp": cp(case)} | {name: peer(name, case, settings) for name in peers}
    costs = measure(tools, settings)
    print_table(title, COST_HEADERS, cost_rows(costs), note)
    return costs


def _compare_real(name: str, settings: Settings) -> None:
    case = fetch(name)
    _compare(f"{name}, one file of {_bytes(case)}", case, OPTIMIZERS, settings)


def run_gpt2(settings: Settings) -> None:
    """time and memory on GPT-2"""
    _compare_real("whisper-tiny-encoder" if settings.small else "gpt2", settings)


def run_real(settings: Settings) -> None:
    """time and memory on more real models"""
    for name in ("resnet-50",) if settings.small else ("resnet-50", "bert-base", "kokoro", "smollm2"):
        _compare_real(name, settings)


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


def run_large(settings: Settings) -> None:
    """time and memory on 2.6 GB and 13 GB, beside cp (needs 27 GB of disk)"""
    hidden = _width(settings, 2048)
    with _decoder(settings, 13, hidden) as case, _decoder(settings, 13, hidden, inline=True) as single_file:
        # The other peers hold several copies of the weights.
        _compare(f"{_bytes(case)} of external data", case, ("ort-offline", "onnxscript"), settings)
        note = _check_rescue(single_file, case, settings)
        _compare(f"One file of {_bytes(single_file)}", single_file, (), settings, note)
    with _decoder(settings, 16, 2 * hidden) as case, _decoder(settings, 16, 64) as twin:
        _compare(f"{_bytes(case)} of external data", case, (), settings)
        _compare_commands(case, twin, settings)


def run_nodes(settings: Settings) -> None:
    """time and memory on 10,000 and 100,000 nodes"""
    layers = round((500 if settings.small else 10_000) / NODES_PER_LAYER)
    with _decoder(settings, layers, 16, inline=True) as case:
        costs = _compare(f"{count_operators(case.model).total():,} nodes", case, OPTIMIZERS, settings)
    # No tool is faster than linear, so the others cannot finish.
    contenders = [name for name in OPTIMIZERS if 10 * costs[name].seconds < settings.limit_seconds]
    with _decoder(settings, 10 * layers, 16, inline=True) as case:
        larger = _compare(f"{count_operators(case.model).total():,} nodes", case, contenders, settings)
    if not costs["ortopt"].failure and not larger["ortopt"].failure:
        print(f"Ten times the nodes take ortopt {ratio(larger['ortopt'].seconds / costs['ortopt'].seconds)} as long.\n")


def run_precision(settings: Settings) -> None:
    """time and memory of fp16, int8 and int4 on 1 GB, beside the runtime's tools, and on 13 GB"""
    hidden, rows = _width(settings, 2048), []
    with _decoder(settings, 5, hidden, inline=True) as case:
        for name in PRECISIONS:
            tools = {
                f"ortopt {name}": ortopt(case, "--pipeline", name),
                f"ort-{name}": peer(f"ort-{name}", case, settings),
            }
            costs = measure(tools, settings)
            rows += [[tool, *cost_cells(cost, costs[f"ortopt {name}"])] for tool, cost in costs.items()]
        print_table(f"Lower precision, one file of {_bytes(case)}", COST_HEADERS, rows)
    with _decoder(settings, 16, 2 * hidden) as case:
        costs = measure({name: ortopt(case, "--pipeline", name, min_runs=1) for name in PRECISIONS}, settings)
        rows = [[f"ortopt {name}", *cost_cells(cost, cost)[::2]] for name, cost in costs.items()]
        print_table(f"Lower precision, {_bytes(case)} of external data", ("tool", "seconds", "peak memory"), rows)
