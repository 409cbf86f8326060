"""Exports tiny transformers with random weights as cases (see case.py), in several spellings.

    .venv-bench/bin/python -m models.export_tiny build/tiny mistral bert-dynamo

A name is a family, or a family and a spelling. To add a family, add a line to FAMILIES. Each export is checked
against PyTorch. Works with transformers 4.57 and 5; to use the latter:

    .venv-bench/bin/python -m pip install --target build/transformers5 'transformers>=5'
    PYTHONPATH=build/transformers5 .venv-bench/bin/python -m models.export_tiny build/tiny5 llama
"""

import argparse
import shutil
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers

from models.case import Arrays, Case, count_operators, defined_places
from models.feeds import DECODER_STEPS, ENCODER_LENGTH, ENCODER_STEPS, Step, text_inputs
from models.runtime import assert_close, open_session, run_session
from models.torch_export import Flattened, export

HIDDEN, HEADS, LAYERS, VOCABULARY, IMAGE_SIZE = 48, 4, 2, 100, 24
# transformers maps these names to each family's own.
SIZES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
COMMON = SIZES | {"max_position_embeddings": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MLP = {"intermediate_size": 80}
GROUPED = MLP | {"num_key_value_heads": 2}
BART = {"decoder_layers": LAYERS, "decoder_attention_heads": HEADS, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80}
T5 = {"d_kv": 12, "d_ff": 80, "num_decoder_layers": LAYERS, "feed_forward_proj": "gated-gelu"}
POSITIONS = ("position_ids",)


@dataclass(frozen=True)
class Family:
    model: str  # A class of transformers, and perhaps one of its parts: "BartModel.encoder".
    kind: Literal["encoder", "decoder", "cross", "image"]  # A cross decoder also attends to an encoder's output.
    config: dict[str, Any] = field(default_factory=dict)  # On top of COMMON.
    inputs: tuple[str, ...] = ()  # Optional inputs to export.
    dtype: str = "float32"

    @property
    def is_causal(self) -> bool:
        return self.kind in ("decoder", "cross")


FAMILIES = {
    "bart_decoder": Family("BartForCausalLM", "cross", BART),
    "bart_encoder": Family("BartModel.encoder", "encoder", BART),
    "bert": Family("BertModel", "encoder", MLP, ("token_type_ids",)),
    "bloom": Family("BloomForCausalLM", "decoder"),
    "clip_text": Family("CLIPTextModel", "encoder", MLP),
    "clip_vision": Family("CLIPVisionModel", "image", MLP | {"image_size": IMAGE_SIZE, "patch_size": 8}),
    "distilbert": Family("DistilBertModel", "encoder", {"hidden_dim": 80}),
    "falcon": Family("FalconForCausalLM", "decoder", {"multi_query": True}, POSITIONS),
    "gemma2": Family(
        "Gemma2ForCausalLM", "decoder", GROUPED | {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 20}
    ),
    "gpt2": Family("GPT2LMHeadModel", "decoder", {"n_inner": 80}, POSITIONS),
    "gpt_neox": Family("GPTNeoXForCausalLM", "decoder", MLP | {"rotary_pct": 0.5}, POSITIONS),
    "gptj": Family("GPTJForCausalLM", "decoder", {"rotary_dim": 8, "n_inner": 80}, POSITIONS),
    "llama": Family("LlamaForCausalLM", "decoder", GROUPED, POSITIONS),
    "llama_fp16": Family("LlamaForCausalLM", "decoder", GROUPED, POSITIONS, dtype="float16"),
    "mistral": Family("MistralForCausalLM", "decoder", GROUPED | {"sliding_window": 6}, POSITIONS),
    "opt": Family("OPTForCausalLM", "decoder", {"ffn_dim": 80, "word_embed_proj_dim": HIDDEN}),
    "phi": Family("PhiForCausalLM", "decoder", MLP | {"partial_rotary_factor": 0.5}, POSITIONS),
    "qwen3": Family("Qwen3ForCausalLM", "decoder", GROUPED | {"head_dim": 16}, POSITIONS),
    "roberta": Family("RobertaModel", "encoder", MLP),
    "t5_decoder": Family("T5Model.decoder", "cross", T5),
}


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
        names = (f"past_key_values.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value"))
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
