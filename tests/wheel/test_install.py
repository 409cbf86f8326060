"""`make check-wheel`: pip installs into fresh environments outside the checkout. The second builds the last commit."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import GPT2_TINY, ROOT

USE = """
import {}
import sys
proto = ortopt.optimize(onnx.load(sys.argv[1]), verify=True)
onnxruntime.InferenceSession(proto.SerializeToString())
text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) {{ y = Add(x, w) }}'
graph = onnx.parser.parse_model(text)
assert ortopt.load(graph, weights={{"w": torch.ones(2)}}).weights["w"].tolist() == [1, 1]
assert ortopt.__file__.startswith(sys.prefix) and ".deps" not in open("/proc/self/maps").read()
"""


@pytest.fixture(scope="module")
def torch_folder():
    """PyPI's torch is gigabytes, so both environments share one."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, "torch"], check=True
        )
        yield folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(source, torch_folder, tmp_path):
    def run(*command, env=None):
        done = subprocess.run([str(part) for part in command], capture_output=True, text=True, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    package = max((ROOT / "dist").glob("*.whl"), key=os.path.getmtime) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(programs / "pip", "install", package, "onnx", "onnxruntime")
    site_packages = Path(f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages")
    (programs.parent / site_packages / "torch.pth").write_text(torch_folder)

    assert (programs / "ortopt").read_bytes().startswith(b"\x7fELF")
    assert ".deps" not in run("ldd", programs / "ortopt")
    assert '"passed"' in run(programs / "ortopt", GPT2_TINY, "-o", "out.onnx", "--verify", "--json", env={})
    for order in ("ortopt, onnx, onnxruntime, torch", "torch, onnxruntime, onnx, ortopt"):
        run(programs / "python", "-c", USE.format(order), GPT2_TINY, env={})
    assert (programs.parent / site_packages / "ortopt/py.typed").exists()
