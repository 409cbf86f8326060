"""whisper-tiny still transcribes speech after fusion, and after int8."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

from harness import count_operators, ortopt
from models.catalog import CATALOG, fetch
from models.runtime import open_session

SENTENCE = "The weather is very nice this morning."
PHONEMES = "ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs ðɪs mˈɔːɹnɪŋ."  # noqa: RUF001
WHISPER_RATE = 16000


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # Gigabytes, which pytest would keep.


def speak(phonemes):
    """The piper voice stands in for a recording."""
    voice = CATALOG["piper"].source
    config = json.loads(Path(hf_hub_download(voice.repository, f"{voice.file}.json")).read_text())
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in config["phoneme_id_map"][symbol]]
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1.1, 0])}
    samples = open_session(fetch("piper").model).run(None, feed)[0].ravel()
    times = np.arange(0, len(samples), config["audio"]["sample_rate"] / WHISPER_RATE)
    return np.interp(times, np.arange(len(samples)), samples)


@pytest.mark.parametrize(("preset", "operator"), [("default", "MultiHeadAttention"), ("int8", "DynamicQuantizeMatMul")])
def test_whisper_transcribes_a_sentence(folder, preset, operator):
    CATALOG["whisper-tiny-encoder"].source.write_folder(folder / "export")
    result = folder / "result"
    ortopt(folder / "export", "-o", result, "--pipeline", preset)
    assert operator in count_operators(result / "decoder_model_merged.onnx")
    processor = AutoProcessor.from_pretrained(result)
    features = processor(speak(PHONEMES), sampling_rate=WHISPER_RATE, return_tensors="pt")
    tokens = ORTModelForSpeechSeq2Seq.from_pretrained(result).generate(**features, language="en", max_new_tokens=30)
    assert processor.decode(tokens[0], skip_special_tokens=True).strip() == SENTENCE
