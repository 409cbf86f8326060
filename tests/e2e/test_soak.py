"""A quick slice of the differential test on generated graphs. `make soak` runs it at length."""

from contextlib import closing

import numpy as np

from tests.soak.__main__ import soak
from tests.soak.oracle import Checker, difference


def test_generated_graphs_keep_their_results(tmp_path):
    with closing(Checker(tmp_path)) as checker:
        outcomes, rules = soak(checker, range(25), small=True)
    assert outcomes["faults"] == 0
    assert outcomes["right"] >= 22
    assert len(rules) >= 30


def test_the_comparison_notices_values_shapes_and_types():
    want = {"y": np.array([1.0, -1e30], np.float32)}
    assert not difference({"y": np.array([1.0001, -1e30], np.float32)}, want, 1e-3)
    for got in (np.array([1.01, -1e30], np.float32), want["y"][None], want["y"].astype(np.float64)):
        assert difference({"y": got}, want, 1e-3)
