"""Writes gpt2-tiny.onnx: two layers of GPT-2 with random weights and a cache.

    .venv-bench/bin/python -m models.export_gpt2_tiny

Opset 14 has neither LayerNormalization nor Gelu, so the exporter spells them out.
"""

from pathlib import Path

from models.export_tiny import SPELLINGS, export_family
from models.families import FAMILIES

if __name__ == "__main__":
    export_family(FAMILIES["gpt2"], SPELLINGS["script14"], Path(__file__).with_name("gpt2-tiny.onnx"))
