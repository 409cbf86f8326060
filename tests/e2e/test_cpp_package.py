"""`cmake --install`, and the example built against that alone, outside the tree."""

import re
import shutil
import subprocess

from harness import ROOT, assert_same_outputs, count_operators, save_model

TOOLS = ROOT / ".deps" / "bin"
EXAMPLE = ROOT / "examples" / "own_pass"
SIGMOID = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[N, 4] x) => (float[N, 4] y) <float one = {1.0}>
    { e = Exp(x) s = Add(one, e) d = Div(e, s) y = Identity(d) }"""


def run(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_program_outside_the_tree_adds_its_own_pass(tmp_path):
    prefix, project, build = tmp_path / "moved", tmp_path / "project", tmp_path / "build"
    run(TOOLS / "cmake", "--install", ROOT / "build", "--prefix", tmp_path / "prefix")
    (tmp_path / "prefix").rename(prefix)
    assert run(prefix / "bin/ortopt", "--version").startswith("ortopt ")

    shutil.copytree(EXAMPLE, project)
    headers = [path.relative_to(prefix / "include") for path in sorted((prefix / "include").rglob("*.h"))]
    with (project / "main.cc").open("a") as source:
        source.writelines(f"#include <{header}>\n" for header in headers)
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"]
    run(TOOLS / "cmake", "-S", project, "-B", build, "-G", "Ninja", *settings)
    run(TOOLS / "cmake", "--build", build)

    model, result = save_model(tmp_path, SIGMOID), tmp_path / "result.onnx"
    assert "stabilize-sigmoid" in run(build / "own_pass", model, result)
    assert count_operators(result) == {"Sigmoid": 1}
    assert_same_outputs(model, result)

    listed = re.findall(r"`((?:graph|io|passes|tools)/\S+\.h)`", (ROOT / "docs/cpp.md").read_text())
    assert listed and all((prefix / "include/ortopt" / header).exists() for header in listed)


def test_the_docs_quote_the_example():
    blocks = re.findall(r"```(cpp|cmake)\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        assert code in (EXAMPLE / ("main.cc" if language == "cpp" else "CMakeLists.txt")).read_text()
