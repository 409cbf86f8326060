"""Runs each `ortopt` command in the code blocks of the README and the manual, on the sample model."""

import re
import shlex
import shutil

import pytest

from harness import GPT2_TINY, ROOT, ortopt, save_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECODER = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[1,S] x) => (float[1,S] present) { present = Neg(x) }"""
WITH_CACHE = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[1,S] x, float[1,P] past) => (float[1,T] present) { n = Neg(x) present = Concat<axis = 1>(past, n) }"""


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def commands(page):
    return [line for text in blocks(page, "", "sh") for line in text.splitlines() if line.startswith("ortopt ")]


@pytest.fixture
def folder(tmp_path):
    """Holds the files that the examples name."""
    (tmp_path / "export").mkdir()
    for name in ("model.onnx", "llama.onnx", "a.onnx", "b.onnx", "export/model.onnx"):
        shutil.copy(GPT2_TINY, tmp_path / name)
    save_model(tmp_path, DECODER, name="decoder_model.onnx")
    save_model(tmp_path, WITH_CACHE, name="decoder_with_past_model.onnx")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_on_a_page_succeed(page, folder):
    for command in commands(page):
        ortopt(*shlex.split(command, comments=True)[1:], cwd=folder)


def test_the_olive_example_runs(folder):
    (workflow,) = blocks(ROOT / "docs" / "switching.md", "json")
    (folder / "olive.json").write_text(workflow)
    ortopt("--pipeline", "olive.json", cwd=folder)
    assert (folder / "out" / "model.onnx").stat().st_size < GPT2_TINY.stat().st_size / 2


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
