"""ortopt merge: each branch of the result computes what its model did."""

import numpy as np
import onnx
import pytest

from harness import NEWEST, RUNTIMES, assert_close, count_operators, normal, optimize, ortopt, save_model

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
# Without the cache the mask is as long as the tokens, and with it longer. Only the decoder has `cross`.
DECODER = f"""{HEADER} g (float[batch,seq,64] x, float[batch,seq] mask, float[batch,frames,64] encoded)
    => (float[batch,seq,64] y, float[batch,seq,64] present, float[batch,frames,64] cross, int64[2] seen) {{
    present = MatMul(x, w)  y = Tanh(present)  cross = MatMul(encoded, v)  seen = Shape(mask) }}"""
WITH_CACHE = f"""{HEADER} g (float[batch,1,64] x, float[batch,total] mask, float[batch,past_seq,64] past)
    => (float[batch,1,64] y, int64[2] seen, float[batch,total,64] present) {{
    new = MatMul(x, renamed)  y = Sigmoid(new)  present = Concat<axis = 1>(past, new)  seen = Shape(mask) }}"""


@pytest.fixture
def models(tmp_path):
    w = normal(64, 64)
    return (
        save_model(tmp_path, DECODER, {"w": w, "v": normal(64, 64, seed=1)}, "decoder.onnx"),
        save_model(tmp_path, WITH_CACHE, {"renamed": w}, "with_cache.onnx"),
    )


def test_each_branch_matches_its_model_and_weights_are_stored_once(tmp_path, models):
    merged = tmp_path / "merged.onnx"
    ortopt("merge", *models, "-o", merged)
    onnx.checker.check_model(merged, full_check=True)
    assert sum(list(tensor.dims) == [64, 64] for tensor in onnx.load(merged).graph.initializer) == 2

    first = {"x": normal(2, 3, 64), "mask": normal(2, 3), "encoded": normal(2, 5, 64)}
    second = {"x": normal(2, 1, 64), "mask": normal(2, 4), "past": normal(2, 3, 64)}
    expected = [NEWEST.run(models[0], first), {**NEWEST.run(models[1], second), "cross": normal(0, 1, 64)}]
    feeds = [
        {**first, "past": normal(2, 0, 64), "use_cache_branch": np.array([False])},
        {**second, "encoded": first["encoded"], "use_cache_branch": np.array([True])},
    ]
    for model in (merged, optimize(merged)):
        for runtime in RUNTIMES:
            for got, want in zip(runtime.run_all(model, feeds, True), expected, strict=True):
                assert_close(got, {name: want[name] for name in expected[0]})

    cached = optimize(merged, passes=[{"pass": "set-inputs", "values": {"use_cache_branch": True}}, "simplify"])
    assert not {"If", "Tanh"} & set(count_operators(cached))


def test_dimensions_share_a_name_only_if_they_are_equal_in_both_branches(tmp_path, models):
    text = WITH_CACHE.replace("past)", "past, float[batch,frames,64] encoded, float[batch,frames] past_cross)")
    twin = save_model(tmp_path, text, {"renamed": normal(64, 64)}, "twin.onnx")
    ortopt("merge", models[0], twin, "-o", tmp_path / "merged.onnx")
    inputs = onnx.load(tmp_path / "merged.onnx").graph.input
    assert {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim[:2]] for value in inputs} == {
        "x": ["batch", "seq"],
        "mask": ["batch", "total"],
        "encoded": ["batch", "frames"],
        "past": ["batch", "past_seq"],
        "past_cross": ["batch", "frames_2"],
        "use_cache_branch": [""],
    }


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"" : 17', '"" : 18', "convert-opset"),
        ("float[batch,total] mask", "int64[batch,total] mask", "'mask' is float in the decoder and int64"),
        ("float[batch,total] mask", "float[total] mask", "'mask' has 2 dimensions"),
        ("seen", "other", "lacks the output 'other'"),
        ("past)", "past, bool[1] use_cache_branch)", "merged already"),
        ("int64[2] seen, ", "", "'seen', which is not a tensor that can be empty"),
        (WITH_CACHE, DECODER.replace(", v)", ", w)").replace(", w)", ", renamed)"), "no input that the first lacks"),
    ],
    ids=["opset", "type", "rank", "extra output", "merged", "fixed output", "no cache"],
)
def test_models_that_do_not_belong_together_are_refused(tmp_path, models, old, new, complaint):
    other = save_model(tmp_path, WITH_CACHE.replace(old, new), {"renamed": normal(64, 64)}, "other.onnx")
    done = ortopt("merge", models[0], other, "-o", tmp_path / "merged.onnx", status=1)
    assert complaint in done.stderr and "other.onnx" in done.stderr
    assert not (tmp_path / "merged.onnx").exists()
