"""What fp16, int8 and int4 do to a language model's predictions."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from bench.cost import PRECISIONS
from bench.report import print_table, size
from bench.results import Result, ortopt_result, peer_result
from bench.settings import Settings
from models.catalog import fetch, tokenizer
from models.feeds import Step, feeds_from_declarations
from models.runtime import open_session

# Chapters of Python's language reference: English prose that every installation has.
CHAPTERS = ("objects", "execmodel", "exceptions")
TOKENS = 256  # From each chapter.


def _log_probabilities(model: Path, texts: np.ndarray) -> np.ndarray:
    session = open_session(model, optimize=True, threads=0)
    (feed,) = feeds_from_declarations(model, [Step(1, TOKENS)])
    logits = np.concatenate([session.run(["logits"], feed | {"input_ids": text[None, :-1]})[0][0] for text in texts])
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def _cells(result: Result, texts: np.ndarray, exact: np.ndarray) -> list[str]:
    if result.fault:
        return [result.fault]
    try:
        predicted = _log_probabilities(result.model, texts)
    except Exception:  # The runtime's errors share no base class.
        return ["does not run"]
    perplexity = np.exp(-np.take_along_axis(predicted, texts[:, 1:].reshape(-1, 1), axis=-1).mean())
    divergence = (np.exp(exact) * (exact - predicted)).sum(axis=-1).mean()
    agreement = (predicted.argmax(axis=-1) == exact.argmax(axis=-1)).mean()
    return [size(result.model.stat().st_size), f"{perplexity:.2f}", f"{divergence:.2g}", f"{agreement:.1%}"]


def _compare(name: str, settings: Settings) -> None:
    case, encode = fetch(name), tokenizer(name).encode
    chapters = CHAPTERS[:1] if settings.small else CHAPTERS
    texts = np.array([encode(" ".join(topics[chapter].split()))[: TOKENS + 1] for chapter in chapters])
    exact = _log_probabilities(case.model, texts)
    rows = [["float", *_cells(Result(case.model, ""), texts, exact)]]
    for precision in PRECISIONS:
        ours = ortopt_result(case, settings.scratch / "converted.onnx", "--pipeline", precision, check=False)
        rows.append([f"ortopt {precision}", *_cells(ours, texts, exact)])
        rows.append([f"ort-{precision}", *_cells(peer_result(f"ort-{precision}", case, check=False), texts, exact)])
    print_table(f"Accuracy: {name}", ["model", "size", "perplexity", "KL from float", "same top token"], rows)


def run_accuracy(settings: Settings) -> None:
    """perplexity after fp16, int8 and int4, beside the runtime's tools"""
    for name in ("gpt2",) if settings.small else ("gpt2", "smollm2"):
        _compare(name, settings)
