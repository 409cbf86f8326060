"""Every other test trusts that the harness notices a wrong result."""

import numpy as np
import pytest

from harness import NEWEST, OLDEST, RunError, assert_close, assert_same_outputs, normal, save_model

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'


def test_a_different_model_is_noticed(tmp_path):
    text = HEADER + "g (float[N,4] x) => (float[N,4] y) { y = Mul(x, w) }"
    source = save_model(tmp_path, text, {"w": normal(4)})
    assert_same_outputs(source, source)
    with pytest.raises(AssertionError, match="feed 0: 'y'"):
        assert_same_outputs(source, save_model(tmp_path, text, {"w": normal(4) * 1.001}, name="other.onnx"))


@pytest.mark.parametrize("got", [np.ones(2, np.float64), np.ones((1, 2), np.float32), np.float32([1, np.nan])])
def test_type_shape_and_nan_count_even_where_values_are_undefined(got):
    want, defined = {"y": np.ones(2, np.float32)}, {"y": np.array([True, False])}
    assert_close({"y": np.float32([1, 7])}, want, defined=defined)
    with pytest.raises(AssertionError):
        assert_close({"y": got}, want, defined=defined)


def test_the_oldest_runtime_is_another_release(tmp_path):
    model = save_model(tmp_path, '<ir_version: 10, opset_import: ["" : 17]> g (float x) => (float y) { y = Neg(x) }')
    assert NEWEST.run(model, {"x": np.array(2, np.float32)}) == {"y": -2}
    with pytest.raises(RunError, match="Unsupported model IR version: 10"):
        OLDEST.run_all(model, [])
