"""optimum's exports, optimized as folders, give the same text through its ORTModel classes."""

import shutil

import numpy as np
import pytest

from harness import count_operators, ortopt
from models.catalog import CATALOG


@pytest.fixture
def folders(request, tmp_path):
    """The export, and the result."""
    export, result = tmp_path / "export", tmp_path / "result"
    CATALOG[request.param].source.write_folder(export)
    ortopt(export, "-o", result)
    for model in export.glob("*.onnx"):
        assert count_operators(result / model.name)["Softmax"] == 0
    yield export, result
    shutil.rmtree(tmp_path)  # Gigabytes, which pytest would keep.


@pytest.mark.parametrize("folders", ["gpt2"], indirect=True)
def test_gpt2_continues_a_prompt_alike(folders):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    def generate(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer("The lighthouse keeper climbed the stairs and saw that", return_tensors="pt")
        model = ORTModelForCausalLM.from_pretrained(folder)
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=30, do_sample=False)[0])

    want, got = map(generate, folders)
    assert len(want.split()) > 25
    assert got == want


@pytest.mark.parametrize("folders", ["whisper-tiny-decoder"], indirect=True)
def test_whisper_transcribes_a_sound_alike(folders):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    time = np.arange(48000) / 16000
    chirp = 0.3 * np.sin(2 * np.pi * (200 + 150 * time) * time) * np.sin(2 * np.pi * 2 * time)

    def transcribe(folder):
        processor = AutoProcessor.from_pretrained(folder)
        features = processor(chirp, sampling_rate=16000, return_tensors="pt").input_features
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
        return processor.decode(model.generate(features, language="en", min_new_tokens=16, max_new_tokens=16)[0])

    want, got = map(transcribe, folders)
    assert len(want) >= 16
    assert got == want
