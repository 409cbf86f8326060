"""Exports tiny transformers with random weights as cases (see case.py), in several spellings.

    .venv-bench/bin/python -m models.export_tiny build/tiny mistral bert-dynamo

A name is a family, or a family and a spelling. To add a family, add a line to families.py. Each export is checked
against PyTorch. Works with transformers 4.57 and 5; to use the latter:

    .venv-bench/bin/python -m pip install --target build/transformers5 'transformers>=5'
    PYTHONPATH=build/transformers5 .venv-bench/bin/python -m models.export_tiny build/tiny5 llama
"""

import argparse
import shutil
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers

from models.case import Arrays, Case, count_operators, defined_places
from models.families import COMMON, FAMILIES, HEADS, HIDDEN, IMAGE_SIZE, LAYERS, VOCABULARY, Family
from models.feeds import DECODER_STEPS, ENCODER_LENGTH, ENCODER_STEPS, Step, text_inputs
from models.runtime import assert_close, open_session, run_session
from models.torch_export import Flattened, export


@dataclass(frozen=True)
class Spelling:
    dynamo: bool  # Otherwise TorchScript.
    attention: Literal["eager", "sdpa"]  # A family without sdpa stays eager.
    opset: int
    cache: bool = True


SPELLINGS = {
    "script14": Spelling(dynamo=False, attention="eager", opset=14),
    "script17": Spelling(dynamo=False, attention="sdpa", opset=17),
    "dynamo": Spelling(dynamo=True, attention="sdpa", opset=18),
    "dynamo_eager": Spelling(dynamo=True, attention="eager", opset=20),
    "dynamo23": Spelling(dynamo=True, attention="sdpa", opset=23),
    "uncached": Spelling(dynamo=False, attention="sdpa", opset=17, cache=False),
}
DEFAULT_SPELLINGS = ("script14", "script17", "dynamo")


def random_model(family: Family, attention: str) -> torch.nn.Module:
    class_name, _, part = family.model.partition(".")
    model_class = getattr(transformers, class_name)
    attention = attention if model_class._supports_sdpa else "eager"
    config = model_class.config_class(**COMMON | family.config, attn_implementation=attention)
    torch.manual_seed(1)
    model = model_class(config).eval().requires_grad_(False)
    # As initialized, biases are zero, norms do not scale and attention is uniform, which would hide many faults.
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(weight + 0.15 * noise if weight.ndim == 1 else noise * HIDDEN**-0.5)
    return (model.get_submodule(part) if part else model).to(getattr(torch, family.dtype))


def make_feed(family: Family, step: Step, cache_shape: tuple[int, int] | None) -> Arrays:
    """`cache_shape` is the number of key heads and their size, for a model that takes a cache."""
    rng = step.rng()

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((step.batch, *shape)).astype(family.dtype)

    if family.kind == "image":
        return {"pixel_values": normal(3, IMAGE_SIZE, IMAGE_SIZE)}
    text = text_inputs(step, VOCABULARY)
    feed = {name: text[name] for name in ("input_ids", "attention_mask", *family.inputs)}
    if family.kind == "cross":
        feed["encoder_hidden_states"] = normal(ENCODER_LENGTH + step.batch, HIDDEN)
        feed["encoder_attention_mask"] = Step(step.batch, ENCODER_LENGTH + step.batch, padding="right").attention_mask()
    if cache_shape:
        heads, head_size = cache_shape
        layers = family.config.get("num_hidden_layers", LAYERS)
        names = (f"past_key_values.{layer}.{part}" for layer in range(layers) for part in ("key", "value"))
        feed |= {name: normal(heads, step.past, head_size) for name in names}
    return feed


def probe_cache_shape(model: torch.nn.Module) -> tuple[int, int]:
    cache = transformers.DynamicCache()
    model(input_ids=torch.ones(1, 2, dtype=torch.int64), past_key_values=cache, use_cache=True)
    _, heads, _, head_size = cache.layers[0].keys.shape
    return heads, head_size


def check_against_torch(flattened: Flattened, path: Path, feeds: list[Arrays], tolerance: float) -> int:
    """Returns the number of norms that ran."""
    norms = [module for module in flattened.modules() if type(module).__name__.endswith("Norm")]
    used = set()
    for norm in norms:
        norm.register_forward_hook(lambda module, *_: used.add(module))
    session = open_session(path)
    for index, feed in enumerate(feeds):
        got = run_session(session, feed)
        assert_close(got, flattened.run(feed), tolerance, tolerance, defined_places(feed, list(got)), f"feed {index}")
    return len(used)


def export_family(family: Family, spelling: Spelling, path: Path) -> tuple[list[Arrays], dict[str, Any]]:
    """Returns the feeds and the description of the case."""
    model = random_model(family, spelling.attention)
    cache_shape = probe_cache_shape(model) if family.is_causal and spelling.cache else None
    feeds = [make_feed(family, step, cache_shape) for step in (DECODER_STEPS if cache_shape else ENCODER_STEPS)]
    flattened = Flattened(model, list(feeds[0]))
    # The exporters specialize on sizes of 0 and 1, on equal sizes, and on a mask without padding.
    example = make_feed(family, Step(3, 7, past=9 if cache_shape else 0, padding="right"), cache_shape)
    export(flattened, example, path, spelling.dynamo, spelling.opset)
    tolerance = 1e-4 if family.dtype == "float32" else 2e-2
    norms = check_against_torch(flattened, path, feeds, tolerance)
    operators = count_operators(path)
    return feeds, {
        "about": f"{family.model} of transformers {transformers.__version__} with random weights; {spelling}.",
        "attention_blocks": operators["Softmax"] + operators["Attention"],
        "norms": norms,
        "rtol": tolerance,
        "atol": tolerance,
        "peer": {
            "model_type": "gpt2" if family.kind == "decoder" else "bert",
            "num_heads": HEADS,
            "hidden_size": HIDDEN,
        },
    }


def write_case(name: str, out: Path) -> bool:
    family, spelling = name.split("-")
    case = Case(out / name)
    shutil.rmtree(case.folder, ignore_errors=True)
    case.folder.mkdir(parents=True)
    try:
        case.complete(*export_family(FAMILIES[family], SPELLINGS[spelling], case.model))
    except Exception as error:  # Not every family survives every exporter, and the others are still wanted.
        shutil.rmtree(case.folder)
        print(f"{name} failed: {' '.join(str(error.__cause__ or error).split())[:500]}", file=sys.stderr)
        return False
    print(case.folder, flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the cases")
    known = f"families: {', '.join(FAMILIES)}; spellings: {', '.join(SPELLINGS)}"
    choices = [*FAMILIES, *(f"{family}-{spelling}" for family in FAMILIES for spelling in SPELLINGS)]
    parser.add_argument("names", nargs="+", metavar="NAME", choices=choices, help=known)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    written = []
    for name in arguments.names:
        full_names = [name] if "-" in name else [f"{name}-{spelling}" for spelling in DEFAULT_SPELLINGS]
        written += [write_case(full_name, arguments.out) for full_name in full_names]
    return 0 if all(written) else 1


if __name__ == "__main__":
    sys.exit(main())
