"""Many small models in one command."""

import shutil
from dataclasses import replace

from bench.measure import COST_HEADERS, Tool, cost_rows, measure
from bench.report import print_table
from bench.settings import ORTOPT, TINY, TOOLS, Settings


def run_batch(settings: Settings) -> None:
    """200 small models in one command, beside a shell loop over onnxslim"""
    count, looped = (10, 2) if settings.small else (200, 10)
    folder = settings.scratch / "batch"
    folder.mkdir()
    models = [shutil.copy(TINY, folder / f"{index}.onnx") for index in range(count)]
    loop = 'for model; do "$0" "$model" "$(basename "$model")" || exit; done'
    tools = {
        "ortopt": Tool([ORTOPT, folder, "-o", "results", "--quiet"], min_runs=3),
        "onnxslim": Tool(["sh", "-c", loop, TOOLS / "onnxslim", *models[:looped]]),
    }
    costs = measure(tools, settings)
    costs["onnxslim"] = replace(costs["onnxslim"], seconds=costs["onnxslim"].seconds * count / looped)
    note = f"The loop ran over {looped} of the copies, and its time is scaled up."
    print_table(f"{count} copies of {TINY.stem}", COST_HEADERS, cost_rows(costs), note)
