"""Makes a failing case smaller while it fails in the same way."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import onnx

from models.runtime import RunError
from tests.soak.builder import Case, Feed, declare
from tests.soak.generate import feeds_for, prune
from tests.soak.oracle import Checker


def _pruned(model: onnx.ModelProto, feeds: list[Feed]) -> Case:
    prune(model)
    return model, feeds_for(model, feeds)


def _shape_over_feeds(model: onnx.ModelProto, feeds: list[Feed], arrays: list[np.ndarray]) -> list[int | str | None]:
    """Names each size after an input's that is the same in every feed."""
    names = {
        tuple(feed[value.name].shape[axis] for feed in feeds): dim.dim_param
        for value in model.graph.input
        if all(value.name in feed for feed in feeds)
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param
    }
    columns = zip(*(array.shape for array in arrays), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else names.get(sizes) for sizes in columns]


def _candidates(checker: Checker, model: onnx.ModelProto, feeds: list[Feed]) -> Iterator[Case]:
    runs = checker.all_values(model, feeds)
    tensors = [
        name
        for name in runs[0]
        if all(np.ndim(run[name]) == np.ndim(runs[0][name]) for run in runs if isinstance(run[name], np.ndarray))
        and isinstance(runs[0][name], np.ndarray)
    ]
    outputs = [value.name for value in model.graph.output]
    for kept in [[name] for name in tensors] + [[name for name in outputs if name != gone] for gone in outputs]:
        if kept and kept != outputs and set(kept) <= set(tensors):
            smaller = copy.deepcopy(model)
            del smaller.graph.output[:]
            smaller.graph.output.extend(declare(name, runs[0][name], [None] * runs[0][name].ndim) for name in kept)
            yield _pruned(smaller, feeds)
    for index, node in reversed(list(enumerate(model.graph.node))):
        name = node.output[0]
        if len(node.output) == 1 and name in tensors and name not in outputs and node.op_type != "Constant":
            arrays = [run[name] for run in runs]
            smaller = copy.deepcopy(model)
            del smaller.graph.node[index]
            smaller.graph.input.append(declare(name, arrays[0], _shape_over_feeds(model, feeds, arrays)))
            yield _pruned(smaller, [{**feed, name: array} for feed, array in zip(feeds, arrays, strict=True)])
    for feed in feeds if len(feeds) > 1 else []:
        yield model, [feed]


def _size(case: Case) -> tuple[int, int, int]:
    return len(case[0].graph.node), len(case[0].graph.output), len(case[1])


def shrink(checker: Checker, case: Case, arguments: list[str], kind: str) -> Case:
    # Two outputs of one node could otherwise take turns for ever.
    candidates = (other for other in _candidates(checker, *case) if _size(other) < _size(case))
    checker.save([])
    with suppress(RunError):
        while batch := list(islice(candidates, 16)):
            for candidate, verdict in zip(batch, checker.check_all(batch, arguments), strict=True):
                if verdict.kind == kind:
                    return shrink(checker, candidate, arguments, kind)
    return case
