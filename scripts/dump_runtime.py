"""Prints, as JSON, the operator schemas and CPU kernels of the ONNX Runtime that this Python imports.

generate_runtime_tables.py runs it once for each release, so it needs nothing but onnxruntime.
"""

import json
import sys
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as registry


def describe_parameter(parameter: Any) -> dict[str, Any]:
    return {
        "name": parameter.name,
        "type": parameter.typeStr,
        "option": parameter.option.name,
        "homogeneous": parameter.isHomogeneous,
    }


def describe_schema(schema: Any) -> dict[str, Any]:
    return {
        "domain": schema.domain,
        "name": schema.name,
        "since": schema.since_version,
        "deprecated": schema.deprecated,
        "inputs": [describe_parameter(parameter) for parameter in schema.inputs],
        "outputs": [describe_parameter(parameter) for parameter in schema.outputs],
        "types": {variable.type_param_str: variable.allowed_type_strs for variable in schema.type_constraints},
        "attributes": {
            name: {"required": attribute.required, "default": attribute._default_value.hex()}
            for name, attribute in schema.attributes.items()
        },
    }


def describe_kernel(kernel: Any) -> dict[str, Any]:
    return {
        "domain": kernel.domain,
        "name": kernel.op_name,
        "versions": kernel.version_range,
        "types": kernel.type_constraints,
    }


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number * 8) + varint(value)
    return varint(number * 8 + 2) + varint(len(value)) + value


def loads(ir_version: int, opsets: dict[str, int]) -> bool:
    """Whether a graph that returns its input loads at these versions."""
    value = field(1, b"x") + field(2, field(1, field(1, 1)))
    model = field(1, ir_version) + field(7, field(2, b"g") + field(11, value) + field(12, value))
    for domain, version in opsets.items():
        model += field(8, field(1, domain.encode()) + field(2, version))
    try:
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except (registry.Fail, registry.InvalidArgument):
        return False
    return True


def main() -> None:
    onnxruntime.set_default_logger_severity(4)
    kernels = [kernel for kernel in registry.get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider"]
    description = {
        "version": onnxruntime.__version__,
        "ir_version": max(version for version in range(8, 32) if loads(version, {"": 13})),
        "opset": max(version for version in range(13, 64) if loads(8, {"": version})),
        "ml_opset": max(version for version in range(1, 16) if loads(8, {"": 13, "ai.onnx.ml": version})),
        "schemas": [describe_schema(schema) for schema in registry.get_all_operator_schema()],
        "kernels": [describe_kernel(kernel) for kernel in kernels],
    }
    json.dump(description, sys.stdout)


if __name__ == "__main__":
    main()
