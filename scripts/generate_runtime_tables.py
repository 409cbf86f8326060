"""Writes the tables that describe ONNX Runtime, from the releases themselves.

Give it one Python interpreter for each release, from the oldest supported to the newest, with none missing.
"""

import argparse
import json
import subprocess
import textwrap
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parent.parent
HEADER = "// Written by scripts/generate_runtime_tables.py from ONNX Runtime {}. Do not edit.\n"
OPEN_RANGE = 999
CONTRIB = "com.microsoft"
CONTRIB_IN_STANDARD_DOMAIN = {"LayerNormalization", "SimplifiedLayerNormalization"}

# Defaults that the kernels have and the schemas leave out.
KERNEL_DEFAULTS: dict[str, dict[str, float]] = {
    "Attention": {"mask_filter_value": -10000.0, "do_rotary": 0, "past_present_share_buffer": 0},
    "QAttention": {"mask_filter_value": -10000.0, "do_rotary": 0, "past_present_share_buffer": 0},
    "MultiHeadAttention": {"mask_filter_value": -10000.0},
    "GroupQueryAttention": {"do_rotary": 0, "rotary_interleaved": 0, "softcap": 0.0},
    "RotaryEmbedding": {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "is_packed_batching": 0},
}

Json = dict[str, Any]
Kernel = dict[str, frozenset[str]]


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
    text = ""
    for schema in sorted(filter(is_contrib, newest["schemas"]), key=qualified_name):
        types = [f"{name}={','.join(sorted(set(map(short_type, each))))}" for name, each in schema["types"].items()]
        attributes = [format_attribute(schema["name"], *each) for each in sorted(schema["attributes"].items())]
        inputs, outputs = format_parameters(schema["inputs"]), format_parameters(schema["outputs"])
        text += format_row(qualified_name(schema), inputs, outputs, " ".join(types), " ".join(attributes))
    return text


def minor(release: Json) -> int:
    return int(release["version"].split(".")[1])


def release_table(releases: list[Json]) -> str:
    rows = [format_row(minor(each), each["ir_version"], each["opset"], each["ml_opset"]) for each in releases]
    return "".join(rows)


def contrib_features(schema: Json) -> list[str]:
    inputs = [f"input {slot}" for slot in range(len(schema["inputs"]))]
    outputs = [f"output {slot}" for slot in range(len(schema["outputs"]))]
    return ["", *inputs, *outputs, *schema["attributes"]]


def feature_table(releases: list[Json]) -> str:
    """When each contrib operator came, and each input, output or attribute that came after it."""
    first: dict[tuple[str, str], int] = {}
    for release in releases:
        for schema in filter(is_contrib, release["schemas"]):
            for feature in contrib_features(schema):
                first.setdefault((qualified_name(schema), feature), minor(release))
    return "".join(
        format_row(op, feature, since)
        for (op, feature), since in sorted(first.items())
        if since > (first[op, ""] if feature else minor(releases[0]))
    )


def serves(kernel: Json, schema: Json) -> bool:
    """A kernel whose range is open serves only the version that it was written for."""
    first, last = kernel["versions"]
    return bool(first == schema["since"] or first < schema["since"] <= last < OPEN_RANGE)


def kernel_types(kernel: Json, schema: Json, newest: Json) -> Kernel:
    """The types that a kernel takes, at the first input or output of each of the newest schema's type variables."""
    types: dict[str, frozenset[str]] = {}
    seen = set()
    for side, prefix in (("inputs", ""), ("outputs", "out")):
        for slot, (parameter, latest) in enumerate(zip(schema[side], newest[side], strict=False)):
            if latest["type"] in seen or not latest["homogeneous"]:
                continue
            seen.add(latest["type"])
            allowed = set(schema["types"].get(parameter["type"], [parameter["type"]]))
            allowed &= set(kernel["types"].get(parameter["type"], allowed))
            types[f"{prefix}{slot}"] = frozenset(map(short_type, allowed)) - {"container"}
    return types


def merge_kernels(kernels: list[Kernel]) -> list[Kernel]:
    """Joins kernels that differ at one place only, which changes nothing in what they take together."""
    for place in reversed(kernels[0] if kernels else {}):
        groups: dict[frozenset[tuple[str, frozenset[str]]], Kernel] = {}
        for kernel in kernels:
            group = groups.setdefault(frozenset(item for item in kernel.items() if item[0] != place), dict(kernel))
            group[place] |= kernel[place]
        kernels = list(groups.values())
    return kernels


def format_kernel(kernel: Kernel, newest: Json) -> str:
    """Leaves out each place where the kernel takes all that the schema allows."""
    everything = kernel_types({"types": {}}, newest, newest)
    narrower = [(place, types) for place, types in kernel.items() if types != everything[place]]
    return " ".join(f"{place}={','.join(sorted(types))}" for place, types in narrower)


def is_function(schema: Json) -> bool:
    if is_contrib(schema) or not onnx.defs.has(schema["name"], schema["since"], schema["domain"]):
        return False
    standard: Any = onnx.defs.get_schema(schema["name"], schema["since"], schema["domain"])
    return bool(standard.function_opset_versions or standard.context_dependent_function_opset_versions)


def kernels_by_version(release: Json, newest: dict[tuple[str, int], Json]) -> dict[tuple[str, int], list[str]]:
    by_name = defaultdict(list)
    for kernel in release["kernels"]:
        by_name[qualified_name(kernel)].append(kernel)
    result = {}
    for schema in release["schemas"]:
        key = (qualified_name(schema), schema["since"])
        if key not in newest or (schema["domain"] == "" and schema["since"] > release["opset"]):
            continue
        kernels = [kernel_types(each, schema, newest[key]) for each in by_name[key[0]] if serves(each, schema)]
        result[key] = [format_kernel(kernel, newest[key]) for kernel in merge_kernels(kernels)]
        result[key] += ["function"] if is_function(schema) else []
    return result


def runs(numbers: list[int], universe: list[int]) -> list[tuple[int, int]]:
    """The first and last of each stretch of `universe` that lies in `numbers`."""
    stretches = [list(group) for inside, group in groupby(universe, numbers.__contains__) if inside]
    return [(stretch[0], stretch[-1]) for stretch in stretches]


def kernel_table(releases: list[Json]) -> str:
    newest = {
        (qualified_name(schema), schema["since"]): schema
        for schema in releases[-1]["schemas"]
        if schema["domain"] in ("", "ai.onnx.ml", CONTRIB)
    }
    tables = {minor(release): kernels_by_version(release, newest) for release in releases}
    versions = defaultdict(list)
    rows = defaultdict(list)
    for op, since in sorted(newest):
        versions[op].append(since)
        known = [table[op, since] for table in tables.values() if (op, since) in table]
        # A release that lacks the opset never gets as far as the kernel. Filling it in lets versions share a row.
        lacking = known[0] if known and not is_contrib(newest[op, since]) else []
        for types in sorted({types for each in known for types in each}):
            having = [release for release, table in tables.items() if types in table.get((op, since), lacking)]
            for stretch in runs(having, list(tables)):
                rows[op, stretch, types].append(since)
    lines = []
    for (op, stretch, types), sinces in rows.items():
        for first, last in runs(sinces, versions[op]):
            end = min((since - 1 for since in versions[op] if since > last), default=OPEN_RANGE)
            lines.append((op, first, end, *stretch, types))
    return "".join(format_row(*line) for line in sorted(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    script = ROOT / "scripts/dump_runtime.py"
    releases = [json.loads(subprocess.check_output([python, script])) for python in parser.parse_args().pythons]
    releases.sort(key=minor)
    if list(map(minor, releases)) != list(range(minor(releases[0]), minor(releases[-1]) + 1)):
        parser.error("give each release once, with none missing")
    header = HEADER.format(f"{releases[0]['version']} to {releases[-1]['version']}")
    (ROOT / "graph/contrib_signatures.inc").write_text(header + contrib_signatures(releases[-1]))
    (ROOT / "passes/runtime/releases.inc").write_text(header + release_table(releases))
    (ROOT / "passes/runtime/contrib_features.inc").write_text(header + feature_table(releases))
    (ROOT / "passes/runtime/cpu_kernels.inc").write_text(header + kernel_table(releases))


if __name__ == "__main__":
    main()
