"""Every pass, preset and command, so that none is slow unseen."""

import json
import subprocess
from pathlib import Path

from bench.cost import decoder, nodes_decoder, width
from bench.measure import Cost, Tool, cp, measure
from bench.report import print_table, size
from bench.settings import ORTOPT, TINY, Settings
from models.case import Case
from models.catalog import fetch

# The passes that do nothing without options.
OPTIONS: dict[str, dict[str, object]] = {
    "convert-opset": {"opset": 21},
    "downgrade-ir": {"ir_version": 7},
    "reshard": {"layout": "shards"},
    "set-inputs": {"values": {"attention_mask": 1}},
    "set-shapes": {"inputs": {"attention_mask": [1, 64]}},
    "extract": {"outputs": ["logits"]},
}
PRESETS = ("copy", "default", "simplify", "llm")
# On 13 GB, the rest would only repeat the copy.
LARGE = ("cp", "preset default", "pass fp16", "pass int8", "pass int4", "pass reshard", "check", "inspect", "diff")


def _pass_names() -> list[str]:
    listing = subprocess.run([ORTOPT, "passes"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if line and " " not in line]


def _steps(name: str) -> str:
    step = {"pass": name, **OPTIONS.get(name, {})}
    # An input becomes a constant only once its shape is fixed.
    return json.dumps([{"pass": "set-shapes", **OPTIONS["set-shapes"]}, step] if name == "set-inputs" else [step])


def _tools(case: Case) -> dict[str, Tool]:
    model, write = case.model, ("-o", "result.onnx", "--quiet")
    commands: dict[str, tuple[str | Path, ...]] = {
        **{f"preset {name}": (model, *write, "--pipeline", name) for name in PRESETS},
        **{f"pass {name}": (model, *write, "--passes", _steps(name)) for name in _pass_names()},
        "--report": (model, *write, "--report", "report.html"),
        "--verify": (model, *write, "--verify"),
        "check": ("check", model),
        "inspect": ("inspect", model),
        "diff": ("diff", model, model),
        "extract": ("extract", model, *write, "--outputs", "logits"),
    }
    return {"cp": cp(case)} | {name: Tool([ORTOPT, *arguments]) for name, arguments in commands.items()}


def _with_merge(case: Case, settings: Settings) -> dict[str, Tool]:
    """The first of the two models that `merge` joins must lack an input."""
    first = settings.scratch / "first.onnx"
    subprocess.run([ORTOPT, case.model, "-o", first, "--quiet", "--passes", _steps("set-inputs")], check=True)
    return _tools(case) | {"merge": Tool([ORTOPT, "merge", first, case.model, "-o", "result.onnx", "--quiet"])}


def _cell(cost: Cost | None) -> str:
    return "" if cost is None else cost.failure or f"{cost.seconds:.3g} s, {size(cost.peak_bytes)}"


def run_everything(settings: Settings) -> None:
    """every pass and command, on a tiny model, GPT-2, 100,000 nodes and 13 GB"""
    tiny = Case(settings.scratch / "tiny")
    tiny.folder.mkdir()
    tiny.model.write_bytes(TINY.read_bytes())
    columns = {"tiny": measure(_with_merge(tiny, settings), settings, max_runs=3)}
    if not settings.small:
        columns["GPT-2"] = measure(_with_merge(fetch("gpt2"), settings), settings, max_runs=1)
    with nodes_decoder(settings, 100_000) as case:
        # The runtime takes minutes to load so many.
        tools = {name: tool for name, tool in _with_merge(case, settings).items() if name != "--verify"}
        columns["100,000 nodes"] = measure(tools, settings, max_runs=1)
    with decoder(settings, 16, width(settings, 4096)) as case:
        columns["13 GB"] = measure({name: _tools(case)[name] for name in LARGE}, settings, max_runs=1)
    rows = [[name, *(_cell(costs.get(name)) for costs in columns.values())] for name in columns["tiny"]]
    print_table("Every pass and command", ("work", *columns), rows)
