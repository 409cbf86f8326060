"""What `make demo` does."""

import json
import shutil

import pytest

from harness import GPT2_TINY, ROOT, assert_same_outputs, count_operators, ortopt
from models.case import defined_places, output_names
from models.feeds import DECODER_STEPS, feeds_from_declarations


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Runs the demo's command in a copy of the two files that it reads."""
    checkout = tmp_path_factory.mktemp("checkout")
    for file in (ROOT / "configs" / "gpt2.json", GPT2_TINY):
        copy = checkout / file.relative_to(ROOT)
        copy.parent.mkdir()
        shutil.copy(file, copy)
    (checkout / "build").mkdir()
    ortopt("--pipeline", "configs/gpt2.json", cwd=checkout)
    return checkout / "configs" / json.loads((ROOT / "configs" / "gpt2.json").read_text())["output"]


def test_gelus_and_norms_are_fused(result):
    before, after = count_operators(GPT2_TINY), count_operators(result)
    assert (before["Tanh"], before["ReduceMean"]) == (2, 10)
    assert (after["Tanh"], after["ReduceMean"]) == (0, 0)


def test_the_result_gives_the_same_logits_and_cache(result):
    feeds = feeds_from_declarations(GPT2_TINY, DECODER_STEPS)
    defined = [defined_places(feed, output_names(GPT2_TINY)) for feed in feeds]
    assert_same_outputs(GPT2_TINY, result, feeds, atol=1e-4, defined=defined)
