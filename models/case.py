"""A case is a folder that holds a model, inputs for it, and what a right result must look like.

model.onnx
feeds/N.npz     one set of inputs each
defined/N.npz   optional: for each output, where its values are defined. Elsewhere they need only be finite.
case.json       `about`, the tolerance, the number of attention blocks and norms, and hints for other optimizers
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Arrays = dict[str, np.ndarray]


def all_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def count_operators(path: Path) -> Counter[str]:
    """Counts the nodes of the main graph, its subgraphs and the functions, by operator."""
    model = onnx.load(path, load_external_data=False)
    return Counter(node.op_type for body in (model.graph, *model.functions) for node in all_nodes(body))


def output_names(path: Path) -> list[str]:
    return [value.name for value in onnx.load(path, load_external_data=False).graph.output]


def defined_places(feed: Arrays, outputs: list[str]) -> Arrays:
    """Masks out what a causal decoder computes for left padding, whose queries see no key at all."""
    if "attention_mask" not in feed or not any(name.startswith("present") for name in outputs):
        return {}
    sees_a_key = feed["attention_mask"].cumsum(axis=1) > 0
    past = sees_a_key.shape[1] - feed["input_ids"].shape[1]
    sees_a_key[:, :past] = True  # Cached entries are only copied.
    if sees_a_key.all():
        return {}
    in_cache, in_logits = sees_a_key[:, None, :, None], sees_a_key[:, past:, None]
    return {name: in_cache if name.startswith("present") else in_logits for name in outputs}


@dataclass(frozen=True)
class Case:
    folder: Path

    @staticmethod
    def find(root: Path) -> list["Case"]:
        return [Case(file.parent) for file in sorted(root.rglob("case.json"))]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def files(self) -> list[Path]:
        """The model and its external data."""
        return sorted(self.folder.glob("model.onnx*"))

    def is_complete(self) -> bool:
        return (self.folder / "case.json").exists()

    def description(self) -> dict[str, Any]:
        return json.loads((self.folder / "case.json").read_text())

    def tolerance(self) -> tuple[float, float]:
        """Relative and absolute."""
        description = self.description()
        return description.get("rtol", 1e-4), description.get("atol", 1e-5)

    def is_torchscript_decoder(self) -> bool:
        """TorchScript names a node after its module's path, with slashes. Dynamo does not."""
        graph = onnx.load(self.model, load_external_data=False).graph
        has_cache = any(value.name.startswith("present") for value in graph.output)
        return has_cache and any(node.name.startswith("/") for node in all_nodes(graph))

    def feeds(self) -> Iterator[tuple[Arrays, Arrays]]:
        """Yields each set of inputs, with the places where the outputs are defined."""
        for file in sorted(self.folder.glob("feeds/*.npz")):
            defined = self.folder / "defined" / file.name
            yield dict(np.load(file)), dict(np.load(defined)) if defined.exists() else {}

    def complete(self, feeds: list[Arrays], description: dict[str, Any], outputs: list[str] | None = None) -> None:
        """Writes everything but the model. case.json comes last, so that an interrupted case is made again.

        `outputs` gives the names of the outputs, for a model that is too large to parse.
        """
        outputs = outputs or output_names(self.model)
        for index, feed in enumerate(feeds):
            for kind, arrays in (("feeds", feed), ("defined", defined_places(feed, outputs))):
                if arrays:
                    (self.folder / kind).mkdir(exist_ok=True)
                    np.savez(self.folder / kind / f"{index}.npz", allow_pickle=False, **arrays)
        (self.folder / "case.json").write_text(json.dumps(description, indent=2) + "\n")
