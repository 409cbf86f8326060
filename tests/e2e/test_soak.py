"""A quick slice of the differential test on generated graphs. `make soak` runs it at length."""

from collections import Counter

import numpy as np

from harness import ORTOPT
from tests.soak.generate import generate
from tests.soak.oracle import RIGHT, difference
from tests.soak.run import Setup, soak


def test_generated_graphs_keep_their_results(tmp_path):
    verdicts = {seed: verdict for seed, verdict, _ in soak(Setup(tmp_path), range(200))}
    assert not {seed: str(verdict) for seed, verdict in verdicts.items() if verdict.is_fault}
    assert Counter(verdict.kind for verdict in verdicts.values())[RIGHT] >= 180
    assert len({rule for verdict in verdicts.values() for rule in verdict.applied}) >= 60


def test_a_crash_is_caught_and_blamed_on_its_graph(tmp_path):
    """The stand-in for ortopt dies on the second graph, whether that comes in a batch or alone."""
    fatal, binary = tmp_path / "fatal.onnx", tmp_path / "fragile"
    fatal.write_bytes(generate(1)[0].SerializeToString())
    binary.write_text(f"""#!/bin/sh
        for model in "$1"/*; do cmp -s "$model" "{fatal}" && kill -KILL $$; done
        exec "{ORTOPT}" "$@"
    """)
    binary.chmod(0o755)
    assert [verdict.kind for _, verdict, _ in soak(Setup(tmp_path, binary), range(3))] == [RIGHT, "crash", RIGHT]


def test_the_comparison_notices_values_shapes_and_types():
    want = {"y": np.array([1.0, -1e30], np.float32)}
    assert not difference({"y": np.array([1.0001, -1e30], np.float32)}, want, 1e-3)
    for got in (np.array([1.01, -1e30], np.float32), want["y"][None], want["y"].astype(np.float64)):
        assert difference({"y": got}, want, 1e-3)
