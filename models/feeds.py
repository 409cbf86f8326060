"""Random inputs for models that follow the input names of Hugging Face's exports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from models.case import Arrays


@dataclass(frozen=True)
class Step:
    """The sizes of one run."""

    batch: int
    new: int
    past: int = 0
    padding: Literal["left", "right", None] = None  # Of the last row.

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.batch, self.new, self.past])

    def attention_mask(self) -> np.ndarray:
        mask = np.ones((self.batch, self.past + self.new), np.int64)
        if self.padding == "left":
            mask[-1, :3] = 0
        elif self.padding == "right":
            mask[-1, -2:] = 0
        return mask


ENCODER_STEPS = [Step(1, 12), Step(3, 10, padding="right"), Step(2, 1)]
DECODER_STEPS = [
    Step(1, 12),
    Step(1, 1, past=12),
    Step(3, 5, past=7),
    Step(2, 10, padding="right"),
    Step(2, 10, padding="left"),
    Step(3, 4, past=9, padding="left"),
]
ENCODER_LENGTH = 13  # Of the encoder's output, when a decoder attends to it.


def text_inputs(step: Step, vocabulary: int) -> Arrays:
    rng, mask = step.rng(), step.attention_mask()
    return {
        "input_ids": rng.integers(3, vocabulary, (step.batch, step.new)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, step.past :],
        "token_type_ids": rng.integers(0, 2, (step.batch, step.new)),
    }


def feeds_from_declarations(model: Path, steps: list[Step], sizes: dict[str, int] | None = None) -> list[Arrays]:
    """Fills the inputs that `model` declares. `sizes` gives the dimensions that a step does not."""
    inputs = onnx.load(model, load_external_data=False).graph.input
    return [{value.name: _fill(value, step, sizes or {}) for value in inputs} for step in steps]


def _fill(value: onnx.ValueInfoProto, step: Step, sizes: dict[str, int]) -> np.ndarray:
    text = text_inputs(step, vocabulary=100)
    if value.name in text:
        return text[value.name]
    if value.name == "use_cache_branch":
        return np.array([step.past > 0])
    sizes = {"encoder_sequence_length": ENCODER_LENGTH} | sizes
    shape = [dim.dim_value or _size(dim.dim_param, step, sizes) for dim in value.type.tensor_type.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    if value.name.endswith("_mask"):
        return np.ones(shape, dtype)
    return np.random.default_rng([*value.name.encode(), *shape]).standard_normal(shape, np.float32).astype(dtype)


def _size(name: str, step: Step, sizes: dict[str, int]) -> int:
    if name.startswith("batch"):
        return step.batch
    if name.startswith("past"):
        return step.past
    return sizes["encoder_sequence_length" if name.startswith("encoder_sequence_length") else name]
