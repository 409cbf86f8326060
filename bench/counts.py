"""How small the graphs get with standard operators alone."""

import statistics
from functools import partial

from bench.latency import time_in_turns
from bench.peers import SIMPLIFIERS
from bench.report import print_table
from bench.results import Result, count_nodes, ortopt_result, peer_result
from bench.settings import Settings
from models.case import Case
from models.catalog import fetch
from models.runtime import open_session

PUBLISHED = ("minilm", "piper", "kokoro", "magika", "silero-vad", "ocr-detection", "ocr-recognition", "ocr-direction")
REAL_MODELS = (*PUBLISHED, "resnet-50", "detr-resnet-50", "whisper-tiny-decoder", "gpt2", "smollm2")


def _cell(result: Result) -> str:
    return result.fault or str(result.nodes())


def _run_time(case: Case, result: Result) -> str:
    """As a share of the source's, on the largest of its inputs."""
    if result.fault:
        return ""
    feed = max((feed for feed, _ in case.feeds()), key=lambda feed: sum(array.size for array in feed.values()))
    sessions = {"source": open_session(case.model, optimize=True), "result": open_session(result.model, optimize=True)}
    seconds = time_in_turns({name: partial(session.run, None, feed) for name, session in sessions.items()})
    return f"{seconds['result'] / seconds['source']:.2f}"


def _compare(title: str, cases: list[Case], settings: Settings) -> None:
    rows, shares, decoder_shares = [], [], []
    for case in cases:
        theirs = [peer_result(peer, case) for peer in SIMPLIFIERS]
        ours = ortopt_result(case, settings.scratch / "counted.onnx", "--target", "onnx")
        source = count_nodes(case.model)
        best = min((result.nodes() for result in theirs if not result.fault), default=source)
        share = (source if ours.fault else ours.nodes()) / best
        shares.append(share)
        if case.is_torchscript_decoder():
            decoder_shares.append(share)
        rows.append([case.name, source, *map(_cell, theirs), _cell(ours), f"{share:.2f}", _run_time(case, ours)])
    note = f"Geometric mean of the share of nodes: {statistics.geometric_mean(shares):.2f}"
    if decoder_shares:
        note += f"; on TorchScript exports of decoders: {statistics.geometric_mean(decoder_shares):.2f}"
    note += f". A peer has fewer nodes on {sum(share > 1 for share in shares)} of {len(shares)} models."
    print_table(
        title, ["model", "source", *SIMPLIFIERS, "ortopt", "ortopt / best peer", "run time / source"], rows, note
    )


def run_counts(settings: Settings) -> None:
    """nodes left by --target onnx and by the simplifiers, and how fast ours run, on real models and on --cases"""
    names = REAL_MODELS[:1] if settings.small else REAL_MODELS
    _compare("Nodes left: real models", [fetch(name) for name in names], settings)
    for folder in settings.case_folders:
        _compare(f"Nodes left: {folder.name}", Case.find(folder), settings)
