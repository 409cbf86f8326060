"""Exports a model of transformers with either of PyTorch's exporters, under the names that optimum uses."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
import transformers
from transformers import masking_utils

from models.case import Arrays, all_nodes

PAST = "past_key_values"


class Flattened(torch.nn.Module):
    """Takes and returns plain tensors, where the model has keyword arguments and a cache object."""

    def __init__(self, model: torch.nn.Module, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs
        self.past = [name for name in inputs if name.startswith(PAST)]
        first_output = "logits" if hasattr(model, "lm_head") else "last_hidden_state"
        self.outputs = [first_output, *(name.replace(PAST, "present") for name in self.past)]
        self.eval()

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        arguments: dict[str, Any] = dict(zip(self.inputs, tensors, strict=True))
        if not self.past:
            return (self.model(**arguments)[0],)
        cache = transformers.DynamicCache()
        for layer in range(len(self.past) // 2):
            cache.update(arguments.pop(f"{PAST}.{layer}.key"), arguments.pop(f"{PAST}.{layer}.value"), layer)
        arguments[PAST] = cache
        if "encoder_hidden_states" in arguments:
            arguments[PAST] = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
        first_output = self.model(**arguments, use_cache=True)[0]
        return first_output, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def tensors(self, feed: Arrays) -> list[torch.Tensor]:
        return [torch.from_numpy(feed[name]) for name in self.inputs]

    def run(self, feed: Arrays) -> Arrays:
        outputs = self(self.tensors(feed))
        return {name: tensor.numpy() for name, tensor in zip(self.outputs, outputs, strict=True)}

    def dynamic_axes(self, name: str) -> dict[int, str]:
        total = "total_sequence_length" if self.past else "sequence_length"
        if "pixel_values" in self.inputs:
            return {0: "batch_size"}
        if name.startswith((PAST, "present")):
            return {0: "batch_size", 2: "past_sequence_length" if name.startswith(PAST) else total}
        if name.startswith("encoder"):
            return {0: "batch_size", 1: "encoder_sequence_length"}
        return {0: "batch_size", 1: total if name == "attention_mask" else "sequence_length"}


def _mask_by_broadcasting(predicate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def build(*indices: torch.Tensor) -> torch.Tensor:
        batches, _, queries, keys = indices
        grid = (index.view([-1 if axis == own else 1 for axis in range(4)]) for own, index in enumerate(indices))
        return predicate(*grid).expand(batches.size(0), 1, queries.size(0), keys.size(0))

    return build


def _traceable_masks() -> contextlib.AbstractContextManager[Any]:
    """transformers 4 evaluates a mask's predicate with vmap, which the exporters cannot follow."""
    if not transformers.__version__.startswith("4."):
        return contextlib.nullcontext()
    return mock.patch.multiple(
        masking_utils, _vmap_for_bhqkv=_mask_by_broadcasting, TransformGetItemToIndex=contextlib.nullcontext
    )


def _drop_stack_traces(path: Path) -> None:
    """They hold the paths of the machine that exported the model."""
    model = onnx.load(path)
    for node in all_nodes(model.graph):
        node.ClearField("doc_string")
        for note in [note for note in node.metadata_props if note.key == "pkg.torch.onnx.stack_trace"]:
            node.metadata_props.remove(note)
    onnx.save(model, path)


def export(model: Flattened, example: Arrays, path: Path, dynamo: bool, opset: int) -> None:
    options: dict[str, Any] = {"input_names": model.inputs, "output_names": model.outputs, "opset_version": opset}
    if dynamo:
        options |= {"dynamic_shapes": ([model.dynamic_axes(name) for name in model.inputs],), "external_data": False}
    else:
        options["dynamic_axes"] = {name: model.dynamic_axes(name) for name in model.inputs + model.outputs}
    with _traceable_masks():
        torch.onnx.export(model, (model.tensors(example),), path, dynamo=dynamo, verbose=False, **options)
    _drop_stack_traces(path)
