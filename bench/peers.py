"""The other optimizers, each called as its documentation advises.

    python bench/peers.py NAME SOURCE RESULT

A peer imports only what it needs, and this file next to nothing, because the whole process is timed.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

INT4_BLOCK_SIZE = 32


def _data_name(result: Path) -> str:
    return f"{result.name}_data"


def _has_external_data(source: Path) -> bool:
    return source.with_name(_data_name(source)).exists()


def ort_offline(source: Path, result: Path) -> None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    # The level above it writes layouts that suit only the machine that ran it.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(result)
    if _has_external_data(source):
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _data_name(result))
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def ort_transformers(source: Path, result: Path) -> None:
    # It needs PyTorch, whose C++ runtime is newer than the system's and so must be loaded before ONNX Runtime's.
    import torch  # noqa: F401
    from onnxruntime.transformers.optimizer import optimize_model

    hints = json.loads(source.with_name("case.json").read_text()).get("peer", {})
    optimize_model(str(source), **hints).save_model_to_file(str(result), _has_external_data(source))


def onnxsim(source: Path, result: Path) -> None:
    from onnxsim import simplify

    simplify(str(source), output_path=str(result))


def onnxslim(source: Path, result: Path) -> None:
    from onnxslim import slim

    slim(str(source), str(result), save_as_external_data=_has_external_data(source))


def onnxscript(source: Path, result: Path, for_ort: bool = False) -> None:
    import onnx_ir
    from onnxscript.optimizer import optimize

    model = optimize(onnx_ir.load(source))
    if for_ort:
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        optimize_for_ort(model)
    onnx_ir.save(model, result, external_data=_data_name(result) if _has_external_data(source) else None)


def onnxscript_for_ort(source: Path, result: Path) -> None:
    onnxscript(source, result, for_ort=True)


def ort_fp16(source: Path, result: Path) -> None:
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(result))


def ort_int8(source: Path, result: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # Seven bits, or the sums saturate on processors without VNNI.
    quantize_dynamic(source, result, per_channel=True, reduce_range=True)


def ort_int4(source: Path, result: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), block_size=INT4_BLOCK_SIZE, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(result))


class Peer(NamedTuple):
    package: str
    run: Callable[[Path, Path], None]


PEERS = {
    "ort-offline": Peer("onnxruntime", ort_offline),
    "ort-transformers": Peer("onnxruntime", ort_transformers),
    "onnxsim": Peer("onnxsim", onnxsim),
    "onnxslim": Peer("onnxslim", onnxslim),
    "onnxscript": Peer("onnxscript", onnxscript),
    "onnxscript-for-ort": Peer("onnxscript", onnxscript_for_ort),
    "ort-fp16": Peer("onnxruntime", ort_fp16),
    "ort-int8": Peer("onnxruntime", ort_int8),
    "ort-int4": Peer("onnxruntime", ort_int4),
}
SIMPLIFIERS = ("onnxsim", "onnxslim", "onnxscript")
OPTIMIZERS = ("ort-offline", "ort-transformers", *SIMPLIFIERS)

if __name__ == "__main__":
    if sys.argv[1] != "ort-transformers":
        # onnxsim imports PyTorch if it can. It is here for the exporters, and must not count against a peer.
        sys.modules["torch"] = None  # type: ignore[assignment]
    PEERS[sys.argv[1]].run(Path(sys.argv[2]), Path(sys.argv[3]))
