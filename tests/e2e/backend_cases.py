"""ONNX's backend tests: small models with their inputs and expected outputs."""

import dataclasses
import warnings
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import model as model_tests
from onnx.backend.test.case import node as node_tests
from onnx.backend.test.case.test_case import TestCase


def _as_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_value(element) for element in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if np.isscalar(value) else value


@cache
def backend_cases(kind: str = "node") -> list[TestCase]:
    """The tests of one operator each, or for the kind "model" those of several. Their tensors are arrays."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node_tests.collect_testcases(None) if kind == "node" else model_tests.collect_testcases()
    return [
        dataclasses.replace(case, data_sets=[tuple(_as_value(list(side)) for side in pair) for pair in case.data_sets])
        for case in cases
        if case.model and case.data_sets
    ]
