"""What fp16, int8 and int4 do to Whisper's transcript and to MiniLM's embeddings. Needs flite, to speak the clip."""

import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np

from bench.cost import PRECISIONS
from bench.report import print_table, size
from bench.results import ortopt_result, peer_result
from models.catalog import fetch, repository, tokenizer
from models.runtime import open_session, run_session

SENTENCE = "The weather is nice today, so we will go for a walk in the park."
SAMPLE_RATE = 16000
MAX_TOKENS = 40
TEXTS = (SENTENCE, "A man is playing a guitar.", "Interest rates rose for the third time this year.")


def _speak(text: str, folder: Path) -> np.ndarray:
    """This voice speaks at SAMPLE_RATE."""
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", folder / "clip.wav"], check=True)
    with wave.open(str(folder / "clip.wav")) as clip:
        return np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 32768


def _transcribe(encoder: Path, decoder: Path, features: np.ndarray) -> str:
    """Decodes greedily: the prompt through the merged decoder's first branch, and the rest through its cache."""
    words = tokenizer("whisper-tiny-decoder")
    prompt = words.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    (hidden,) = open_session(encoder, optimize=True).run(None, {"input_features": features})
    session = open_session(decoder, optimize=True)
    pasts = [value for value in session.get_inputs() if value.name.startswith("past_key_values")]
    cache = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in pasts}
    tokens: list[int] = []
    while len(tokens) < MAX_TOKENS and words.eos_token_id not in tokens:
        step = {"input_ids": np.array([tokens[-1:] or prompt]), "use_cache_branch": np.array([bool(tokens)])}
        outputs = run_session(session, step | cache | {"encoder_hidden_states": hidden})
        for name in cache:
            if not tokens or ".decoder." in name:
                cache[name] = outputs[name.replace("past_key_values", "present")]
        tokens.append(int(outputs["logits"][0, -1].argmax()))
    return str(words.decode(tokens, skip_special_tokens=True)).strip()


def compare_transcripts(folder: Path) -> None:
    from transformers import AutoFeatureExtractor

    cases = fetch("whisper-tiny-encoder"), fetch("whisper-tiny-decoder")
    extract = AutoFeatureExtractor.from_pretrained(repository(cases[0].name))
    features = extract(_speak(SENTENCE, folder), sampling_rate=SAMPLE_RATE, return_tensors="np").input_features
    rows = []
    for name in ("float", *PRECISIONS):
        encoder, decoder = (
            case.model
            if name == "float"
            else ortopt_result(case, folder / f"{case.name}.onnx", "--pipeline", name, check=False).model
            for case in cases
        )
        stored = size(encoder.stat().st_size + decoder.stat().st_size)
        rows.append([name, stored, _transcribe(encoder, decoder, features)])
    print_table(f"whisper-tiny hears '{SENTENCE}'", ["model", "size", "transcript"], rows)


def compare_embeddings(folder: Path) -> None:
    case, encode = fetch("minilm"), tokenizer("minilm")
    feeds = [dict(encode(text, return_tensors="np")) for text in TEXTS]

    def embed(model: Path) -> np.ndarray:
        session = open_session(model, optimize=True)
        return np.concatenate([session.run(None, feed)[0][0] for feed in feeds])

    exact, rows = embed(case.model), []
    for name in PRECISIONS:
        results = {
            f"ortopt {name}": ortopt_result(case, folder / "minilm.onnx", "--pipeline", name, check=False),
            f"ort-{name}": peer_result(f"ort-{name}", case, check=False),
        }
        for tool, result in results.items():
            if result.fault:
                rows.append([tool, "", result.fault])
                continue
            error = np.linalg.norm(embed(result.model) - exact) / np.linalg.norm(exact)
            rows.append([tool, size(result.model.stat().st_size), f"{error:.3g}"])
    print_table("MiniLM's token embeddings", ["model", "size", "relative error"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare_transcripts(Path(scratch))
        compare_embeddings(Path(scratch))
