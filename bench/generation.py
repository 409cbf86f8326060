"""Runs a result of the `llm` preset as it is meant to be run: with one buffer for the past and the present cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from bench.results import Result, ortopt_result
from models.case import Arrays, Case
from models.runtime import open_session


def bind_shared_cache(session: ort.InferenceSession, feed: Arrays) -> Callable[[], np.ndarray]:
    """Returns a function that runs the step and gives its logits."""
    binding, buffers = session.io_binding(), {}
    binding.bind_output("logits")
    for name, array in feed.items():
        is_cache = name.startswith("past_key_values")
        room = ((0, 0), (0, 0), (0, feed["input_ids"].shape[1]), (0, 0))
        buffers[name] = ort.OrtValue.ortvalue_from_numpy(np.pad(array, room) if is_cache else array.copy())
        if is_cache:
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffers[name])

    def run() -> np.ndarray:
        for name, buffer in buffers.items():  # As a generation loop does. It also keeps the buffers alive.
            binding.bind_ortvalue_input(name, buffer)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run


def llm_result(case: Case, model: Path) -> Result:
    """Checks the last logits of a single sequence, which the narrowed contract keeps."""
    result = ortopt_result(case, model, "--pipeline", "llm", check=False)
    if result.fault:
        return result
    source, session = open_session(case.model), open_session(model, optimize=True)
    feeds = [feed for feed, _ in case.feeds() if len(feed["input_ids"]) == 1]
    pairs = ((bind_shared_cache(session, feed)(), source.run(["logits"], feed)[0][:, -1:]) for feed in feeds)
    is_right = all(got.shape == want.shape and np.allclose(got, want, *case.tolerance()) for got, want in pairs)
    return Result(model, "" if is_right else "wrong")
