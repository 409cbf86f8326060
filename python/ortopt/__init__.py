"""Repairs, simplifies and fuses ONNX models."""

from ._batch import optimize_many
from ._core import VERSION, Graph, Node, Value
from ._model import Model, Pass, Pipeline, Report, Verify, load, steps_of
from ._optimize import optimize
from ._simplify import simplify
from .errors import (
    EditError,
    Error,
    ModelError,
    ModelWarning,
    OptimizeError,
    PassError,
    PipelineError,
    StaleError,
    VerificationError,
)

__version__ = VERSION

__all__ = [
    "EditError",
    "Error",
    "Graph",
    "Model",
    "ModelError",
    "ModelWarning",
    "Node",
    "OptimizeError",
    "Pass",
    "PassError",
    "Pipeline",
    "PipelineError",
    "Report",
    "StaleError",
    "Value",
    "VerificationError",
    "Verify",
    "load",
    "optimize",
    "optimize_many",
    "simplify",
    "steps_of",
]
