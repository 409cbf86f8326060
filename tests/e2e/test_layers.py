"""Each folder includes only the layers that docs/architecture.md allows it."""

import re

import pytest

from harness import ROOT

MAY_USE = {"graph": set(), "io": {"graph"}, "passes": {"graph"}, "tools": {"graph", "io", "passes"}}


@pytest.mark.parametrize("layer", MAY_USE)
def test_includes_follow_the_layers(layer):
    forbidden = "|".join({*MAY_USE, "python", "tests"} - MAY_USE[layer] - {layer})
    sources = [path for path in (ROOT / layer).rglob("*") if path.suffix in (".cc", ".h")]
    assert sources
    assert [path for path in sources if re.search(rf'#include "({forbidden})/', path.read_text())] == []
