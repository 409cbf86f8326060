"""Many models at once, on any executor."""

from __future__ import annotations

import dataclasses
import json
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from . import _core
from ._model import Pipeline, StrPath, Verify, make_options
from .errors import ModelWarning, OptimizeError


def optimize_many(
    models: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    pipeline: Pipeline = "default",
    target: str | None = None,
    provider: str | None = None,
    verify: bool | Verify = False,
    force: bool = False,
    executor: Executor | None = None,
) -> dict[str, Any]:
    """Optimizes models and folders into the folder `output`, as the command line does, and returns the batch's report.

    A model that fails has the state "failed", and does not stop the others. Each model is one task for `executor`,
    whose workers must see the files under the same paths. The default is a thread for each core.
    """
    start = time.monotonic()
    job = _Job.of(pipeline, target, provider, verify, force)
    inputs = [models] if isinstance(models, str | os.PathLike) else models
    pairs, companions, plan_warnings = _core.plan_batch(
        [Path(path).absolute() for path in inputs], Path(output).absolute()
    )
    with nullcontext(executor) if executor else ThreadPoolExecutor(1 if verify else os.cpu_count()) as workers:
        items = _update_models(pairs, job, workers)
    copied, errors = _copy_companions(companions)
    doubts = [f"{item['input']}: {item['message']}" for item in items if item["message"] and item["state"] != "failed"]
    for message in [*plan_warnings, *doubts]:
        warnings.warn(message.strip(), ModelWarning, stacklevel=2)
    return {
        "ortopt": _core.VERSION,
        "seconds": time.monotonic() - start,
        "models": items,
        "copied": copied,
        "warnings": plan_warnings,
        "errors": errors,
    }


@dataclasses.dataclass(frozen=True)
class _Job:
    """What a worker needs, in a form that pickles and does not depend on its working folder."""

    pipeline: Pipeline
    target: str | None
    provider: str | None
    verify: bool | Verify
    force: bool

    @staticmethod
    def of(pipeline: Pipeline, target: str | None, provider: str | None, verify: bool | Verify, force: bool) -> _Job:
        if not isinstance(pipeline, str | os.PathLike | Mapping):
            pipeline = list(pipeline)  # An iterator would be used up before the first model.
        options = make_options(pipeline, target, provider, verify)  # A mistake is one error here, not one a model.
        if isinstance(verify, Verify):
            inputs = [Path(path).absolute() for path in verify.paths()]
            runtime = Path(verify.runtime).absolute() if verify.runtime else None
            verify = dataclasses.replace(verify, inputs=inputs, runtime=runtime)
        if isinstance(pipeline, str | os.PathLike):
            for note in options.notes:  # They are no part of the JSON.
                warnings.warn(note, ModelWarning, stacklevel=3)
            return _Job(json.loads(options.to_json()), target, provider, verify, force)
        # Nothing shows whether a function has changed since the last run.
        return _Job(pipeline, target, provider, verify, force or any(map(callable, pipeline)))


def _update_models(pairs: list[tuple[Path, Path]], job: _Job, executor: Executor) -> list[dict[str, Any]]:
    futures: list[Future[dict[str, Any]]] = []
    try:
        futures.extend(executor.submit(_update_model, source, result, job) for source, result in pairs)
        return [_item_of(future, *pair) for future, pair in zip(futures, pairs, strict=True)]
    except BaseException:
        for future in futures:
            future.cancel()
        raise


def _update_model(source: Path, result: Path, job: _Job) -> dict[str, Any]:
    options = make_options(job.pipeline, job.target, job.provider, job.verify)
    return json.loads(_core.update_model(source, result, options, job.force))


def _item_of(future: Future[dict[str, Any]], source: Path, result: Path) -> dict[str, Any]:
    try:
        return future.result()
    except Exception as error:  # The executor lost the task, and did not or could not run it again.
        return json.loads(_core.failed_model(source, result, f"{source}: the executor gave {error!r}"))


def _copy_companions(pairs: list[tuple[Path, Path]]) -> tuple[list[str], list[str]]:
    copied, errors = [], []
    for source, result in pairs:
        try:
            _core.copy_companion(source, result)
            copied.append(str(result))
        except OptimizeError as error:
            errors.append(str(error))
    return copied, errors
