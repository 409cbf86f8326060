"""Writes the tables that describe ONNX Runtime, from the releases themselves.

Give it one Python interpreter for each release, from the oldest supported to the newest, with none missing.
"""

import argparse
import json
import subprocess
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parent.parent
HEADER = "// Written by scripts/generate_runtime_tables.py from ONNX Runtime {}. Do not edit.\n"
CONTRIB = "com.microsoft"
CONTRIB_IN_STANDARD_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization"}

# Defaults that the kernels have and the schemas leave out.
ROTARY_DEFAULTS = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "is_packed_batching": 0}
KERNEL_DEFAULTS: dict[str, dict[str, float]] = {
    "Attention": {"mask_filter_value": -10000.0, "do_rotary": 0, "past_present_share_buffer": 0},
    "QAttention": {"mask_filter_value": -10000.0, "do_rotary": 0, "past_present_share_buffer": 0},
    "MultiHeadAttention": {"mask_filter_value": -10000.0},
    "GroupQueryAttention": {"do_rotary": 0, "rotary_interleaved": 0, "softcap": 0.0},
    "RotaryEmbedding": ROTARY_DEFAULTS,
}

Json = dict[str, Any]


def qualified_name(entry: Json) -> str:
    return f"{entry['domain']}.{entry['name']}".lstrip(".")


def is_contrib(schema: Json) -> bool:
    in_standard_domain = schema["name"] in CONTRIB_IN_STANDARD_DOMAIN and schema["since"] == 1
    return bool(schema["domain"] == CONTRIB or (schema["domain"] == "" and in_standard_domain))


def short_type(name: str) -> str:
    return name.removeprefix("tensor(").removesuffix(")") if name.startswith("tensor(") else "container"


def format_row(*fields: str | int) -> str:
    """One initializer, with a field on each line if they do not fit on one."""
    line = "{" + ", ".join(json.dumps(field) for field in fields) + "},"
    if len(line) <= 120:
        return line + "\n"

    def wrap(text: str) -> str:
        parts = textwrap.wrap(text, 114, drop_whitespace=False, break_long_words=False, break_on_hyphens=False)
        return "\n ".join(json.dumps(part) for part in parts or [""])

    return "{" + ",\n ".join(wrap(field) if isinstance(field, str) else str(field) for field in fields) + "},\n"


def format_parameters(parameters: list[Json]) -> str:
    def suffix(parameter: Json) -> str:
        return {"Single": "", "Optional": "?", "Variadic": "*" if parameter["homogeneous"] else "+"}[
            parameter["option"]
        ]

    def type_of(parameter: Json) -> str:
        return short_type(parameter["type"]) if "(" in parameter["type"] else parameter["type"]

    return " ".join(f"{each['name'].replace(' ', '_')}:{type_of(each)}{suffix(each)}" for each in parameters)


def format_attribute(op: str, name: str, attribute: Json) -> str:
    proto = onnx.AttributeProto.FromString(bytes.fromhex(attribute["default"]))
    value = onnx.helper.get_attribute_value(proto) if proto.type else KERNEL_DEFAULTS.get(op, {}).get(name)
    if isinstance(value, bytes):
        return f"{name}=s:{value.decode()}"
    if isinstance(value, float):
        return f"{name}=f:{np.float32(value)!s}"
    if isinstance(value, int):
        return f"{name}=i:{value}"
    return name + ("!" if attribute["required"] else "")


def contrib_signatures(newest: Json) -> str:
    text = HEADER.format(newest["version"])
    for schema in sorted(filter(is_contrib, newest["schemas"]), key=qualified_name):
        types = [f"{name}={','.join(sorted(set(map(short_type, each))))}" for name, each in schema["types"].items()]
        attributes = [format_attribute(schema["name"], *each) for each in sorted(schema["attributes"].items())]
        inputs, outputs = format_parameters(schema["inputs"]), format_parameters(schema["outputs"])
        text += format_row(qualified_name(schema), inputs, outputs, " ".join(types), " ".join(attributes))
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    script = ROOT / "scripts/dump_runtime.py"
    releases = [json.loads(subprocess.check_output([python, script])) for python in parser.parse_args().pythons]
    (ROOT / "graph/contrib_signatures.inc").write_text(contrib_signatures(releases[-1]))


if __name__ == "__main__":
    main()
