"""Batches, and the passes and the writer within them, on several threads. `make sanitize` runs this under TSan."""

import shutil

import onnx
import pytest
from weight_files import make_weights, move_out, save_weights

from harness import GPT2_TINY, normal, ortopt, save_model

# The weights take several of the writer's pieces. The table and the head are tied, and the sizes overflow.
LARGE = """
<ir_version: 8, opset_import: ["" : 17]>
g (int64[N] ids, float[4294967296, 4294967296] vast) => (float[N, 800] y, int64 size) <float two = {2}> {
    embedded = Gather(table, ids)
    scaled = Mul(w, two)
    turned = Transpose(scaled)
    hidden = MatMul(embedded, turned)
    y = MatMul(hidden, head)
    size = Size(vast)
}"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    table = normal(800, 768)
    large = save_model(folder, LARGE, {"table": table, "head": table.T, "w": normal(768, 768)}, "inline.onnx")
    model = onnx.load(large)
    for tensor in model.graph.initializer[1:]:
        move_out(tensor, folder, "external.data")
    (folder / "external.onnx").write_bytes(model.SerializeToString())
    for name in ("a", "b"):
        shutil.copy(GPT2_TINY, folder / f"gpt2_{name}.onnx")
        # More files than are kept open.
        save_weights(folder / f"files_{name}.onnx", make_weights([300] * 40), [f"{name}{i}" for i in range(40)])
    return folder


@pytest.mark.parametrize("preset", ["default", "fp16", "int8", "int4"])
def test_a_batch_gives_the_same_bytes_on_any_number_of_threads(models, tmp_path, preset):
    results = []
    for jobs in (1, 6):
        ortopt(models, "-o", tmp_path / str(jobs), "--pipeline", preset, "--jobs", jobs)
        results.append({path.name: path.read_bytes() for path in (tmp_path / str(jobs)).glob("*.onnx*")})
    assert sum(name.endswith(".onnx") for name in results[0]) == 6
    assert results[0].keys() == results[1].keys()
    assert [name for name in results[0] if results[0][name] != results[1][name]] == []
