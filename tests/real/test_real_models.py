"""Real models give the same tokens and embeddings after ortopt, and have everything fused that can be."""

import functools
import shutil

import numpy as np
import pytest

from harness import assert_close, count_operators, ortopt
from models.catalog import CATALOG, fetch, tokenizer
from models.feeds import Step, feeds_from_declarations
from models.runtime import open_session, run_session

GELUS = ("Gelu", "FastGelu", "BiasGelu")
ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
PROMPT = "The lighthouse keeper climbed the stairs and saw that"


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")

    @functools.cache
    def optimize(name, *arguments):
        result = folder / f"{'_'.join((name, *arguments))}.onnx"
        ortopt(fetch(name).model, "-o", result, *arguments)
        return result

    yield optimize
    shutil.rmtree(folder)  # Gigabytes, which pytest would keep.


def count(model, names):
    operators = count_operators(model)
    return sum(operators[name] for name in names)


def count_norms(model):
    return sum(count for name, count in count_operators(model).items() if name.endswith("Normalization"))


def greedy(model, prompt, new_tokens, **context):
    """Decodes with the cache. `context` is the encoder's output and mask, for a decoder that attends to one."""
    session, tokens = open_session(model, optimize=True), list(prompt)
    (feed,) = feeds_from_declarations(model, [Step(1, len(prompt))])
    past = 0
    for _ in range(new_tokens):
        step = {
            "input_ids": np.array([tokens[past:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(past, len(tokens))[None],
            "use_cache_branch": np.array([past > 0]),
        }
        feed |= {name: array for name, array in (step | context).items() if name in feed}
        outputs = run_session(session, feed)
        for name, array in outputs.items():
            # A merged decoder computes the keys and values of the encoder's output in the first step only.
            if name.startswith("present") and not (past and ".encoder." in name):
                feed[name.replace("present", "past_key_values")] = array
        past = len(tokens)
        tokens.append(int(outputs["logits"][0, -1].argmax()))
    return tokens[len(prompt) :]


def encode(model, feed):
    return run_session(open_session(model, optimize=True), feed)["last_hidden_state"]


def test_the_gpt2_preset_fuses_every_gelu_and_norm(optimized):
    result = optimized("gpt2", "--pipeline", "gpt2")
    assert (count(result, GELUS), count_norms(result)) == (12, 25)


@pytest.mark.parametrize(("name", "arguments"), [("gpt2", ("--pipeline", "gpt2")), ("gpt2", ()), ("smollm2", ())])
def test_greedy_decoding_gives_the_same_50_tokens(optimized, name, arguments):
    prompt = tokenizer(name).encode(PROMPT)
    want = greedy(fetch(name).model, prompt, 50)
    assert len(set(want)) > 10
    assert greedy(optimized(name, *arguments), prompt, 50) == want


@pytest.mark.parametrize("name", ["minilm", "bert-base"])
def test_a_padded_batch_gives_the_same_embeddings(optimized, name):
    feed = dict(tokenizer(name)([PROMPT, "Hello."], padding=True, return_tensors="np"))
    np.testing.assert_allclose(encode(optimized(name), feed), encode(fetch(name).model, feed), atol=1e-4)


def test_t5_gives_the_same_translation(optimized):
    words = tokenizer("t5-small-encoder")
    feed = dict(words("translate English to German: The house is wonderful.", return_tensors="np"))
    states, mask = encode(optimized("t5-small-encoder"), feed), feed["attention_mask"]
    tokens = greedy(optimized("t5-small-decoder"), [0], 6, encoder_hidden_states=states, encoder_attention_mask=mask)
    assert words.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_whisper_gives_the_same_tokens(optimized):
    feed, _ = next(fetch("whisper-tiny-encoder").feeds())
    prompt = tokenizer("whisper-tiny-decoder").encode("<|startoftranscript|><|en|>", add_special_tokens=False)

    def transcribe(model_of):
        states = encode(model_of("whisper-tiny-encoder"), feed)
        return greedy(model_of("whisper-tiny-decoder"), prompt, 20, encoder_hidden_states=states)

    assert transcribe(optimized) == transcribe(lambda name: fetch(name).model)


@pytest.mark.parametrize("arguments", [(), ("--target", "onnx")], ids=["default", "onnx"])
@pytest.mark.parametrize("name", CATALOG)
def test_outputs_match_at_several_shapes(optimized, name, arguments):
    case = fetch(name)
    source, result = open_session(case.model), open_session(optimized(name, *arguments))
    for index, (feed, defined) in enumerate(case.feeds()):
        assert_close(run_session(result, feed), run_session(source, feed), *case.tolerance(), defined, f"feed {index}")


@pytest.mark.parametrize("name", [name for name, entry in CATALOG.items() if "norms" in entry.description])
def test_every_norm_and_attention_block_is_recognised(optimized, name):
    expected, result = CATALOG[name].description, optimized(name)
    assert count_norms(result) == expected["norms"]
    # Grouped heads are fastest as standard operators, without the Expands that repeat them.
    if name in ("smollm2", "deep-llama"):
        assert count(result, ["Expand", "Tile"]) < expected["attention_blocks"]
    else:
        assert count(result, ATTENTIONS) == expected["attention_blocks"]
