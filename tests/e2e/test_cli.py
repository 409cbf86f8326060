"""The command line: pipelines, exit statuses, streams, reports and the generated reference."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
from functools import partial

import jsonschema
import onnx
import pytest

from harness import ORTOPT, ROOT, assert_same_outputs, count_operators, ortopt, save_model

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
RELU = HEADER + "g (float[N] x) => (float[N] y) { same = Identity(x) y = Relu(same) }"
NEARLY_GELU = """
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[N,8] x) => (float[N,8] y) <float half = {0.5}, float one = {1.0}, float root2 = {1.41}> {
        scaled = Div(x, root2)
        e = Erf(scaled)
        gate = Add(e, one)
        gated = Mul(gate, x)
        y = Mul(gated, half)
    }"""
ENDLESS = """
    <ir_version: 8, opset_import: ["" : 17]>
    g (float x) => (float y) <int64 trips = {1000000000000}, bool go = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c) w = Sin(v) }>
    }"""
HOSTILE = '<script>document.title="owned"</script><img src=x>\x1b[2J"&'


def test_the_summary_says_what_changed_and_where_the_result_loads(gpt2_tiny, tmp_path):
    done = ortopt(gpt2_tiny, "-o", tmp_path / "out.onnx")
    before, after = (count_operators(path).total() for path in (gpt2_tiny, tmp_path / "out.onnx"))
    assert re.search(rf"Nodes +{before} +{after} ", done.stdout)
    for words in ("attention 2/2", "ONNX Runtime 1.16 or later", "--target onnx"):
        assert words in done.stdout
    assert done.stderr == ""
    assert "--target onnx" not in ortopt(gpt2_tiny, "-o", tmp_path / "plain.onnx", "--target", "onnx").stdout

    assert ortopt(gpt2_tiny, "-o", tmp_path / "again.onnx", "--quiet").stdout == ""
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "out.onnx").read_bytes()


def test_a_pipeline_file_names_files_relative_to_itself_and_the_command_line_wins(tmp_path):
    source = save_model(tmp_path, RELU, name="modèle.onnx")
    (tmp_path / "configs").mkdir()
    pipeline = tmp_path / "configs" / "é.json"
    text = '// Saved on Windows.\r\n{"input": "../modèle.onnx", "output": "../out/a.onnx",\r\n"passes": ["simplify"]}'
    pipeline.write_bytes(text.encode("utf-8-sig"))

    assert "-o" in ortopt("--pipeline", pipeline, source, status=2).stderr
    ortopt("--pipeline", pipeline, "-o", tmp_path / "b.onnx")
    assert not (tmp_path / "out").exists()
    ortopt("--pipeline", pipeline)
    for result in ("out/a.onnx", "b.onnx"):
        assert count_operators(tmp_path / result) == {"Relu": 1}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, "no model"),
        ("model.onnx", 2, "-o"),
        ("model.onnx out.onnx", 2, "the output after -o"),
        ("chek model.onnx", 2, "did you mean 'check'"),
        ("model.onnx -o out.onnx --frobnicate", 2, "--frobnicate"),
        ("model.onnx -o out.onnx --pipeline gtp2", 2, "did you mean 'gpt2'"),
        ("model.onnx -o out.onnx --passes simplfy", 2, "did you mean 'simplify'"),
        ("model.onnx -o out.onnx --target ort-0.1", 2, "ort-0.1"),
        ("model.onnx -o out.onnx --rtol 1", 2, "--verify"),
        ("model.onnx -o out.onnx --verify --rtol nan", 2, "--rtol"),
        ("simplify model.onnx a.onnx -o out.onnx", 2, "excludes"),
        ("model.onnx -o out.onnx --report r.txt", 2, ".json or .html"),
        ("model.onnx -o out.onnx --pipeline good.json --report ./good.json", 2, "would overwrite"),
        ("--target onnx check model.onnx", 2, "must come first"),
        ("model.onnx -o out.onnx --report model.onnx/r.json", 1, "cannot be written"),
        ("model.onnx -o out.onnx --pipeline bad.json", 1, "bad.json:2: unknown pass 'fuze'"),
        ("model.onnx -o out.onnx --verify --runtime none.so", 1, "pip install onnxruntime"),
        ("missing.onnx -o out.onnx", 1, "missing.onnx"),
        ("model.onnx -o out.ort", 1, ".ort format"),
        ("model.onnx -o -", 2, "standard output"),
        ("model.onnx -o good.json --pipeline ./good.json", 2, "would overwrite the pipeline"),
        ("model.onnx -o out.onnx --pipeline simplify,fuse", 2, "with --passes"),
        ("model.onnx -o out.onnx --passes default", 2, "with --pipeline"),
        ("simplify model.onnx out.onnx --custom-lib ops.so", 2, "--custom-lib"),
        ("simplify model.onnx out.onnx third.onnx", 2, "CHECK_N"),
        ("extract model.onnx -o out.onnx --outputs sme", 1, "did you mean 'same'"),
    ],
)
def test_a_refusal_says_why_on_stderr_and_leaves_no_file(tmp_path, arguments, status, words):
    save_model(tmp_path, RELU)
    (tmp_path / "good.json").write_text('{"passes": []}')
    (tmp_path / "bad.json").write_text('{"passes":\n["fuze"]}')
    done = ortopt(*arguments.split(), status=status, cwd=tmp_path)
    assert words in done.stderr
    assert done.stdout == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.json", "good.json", "model.onnx"]


def test_a_defect_that_remains_is_a_warning_even_when_quiet(tmp_path):
    source = save_model(tmp_path, HEADER + "g (float[2] a, float[3] b) => (float[3] y) { [sum] y = Add(a, b) }")
    done = ortopt(source, "-o", tmp_path / "out.onnx", "--quiet")
    assert "1 defect" in done.stderr
    assert "Add node 'sum'" in done.stderr


def test_a_named_target_is_fitted_under_any_pipeline(tmp_path):
    source = save_model(tmp_path, RELU.replace("ir_version: 8", "ir_version: 10"))
    ortopt(source, "-o", tmp_path / "out.onnx", "--pipeline", "copy", "--target", "ort-1.16")
    assert onnx.load(tmp_path / "out.onnx").ir_version <= 9
    assert_same_outputs(source, tmp_path / "out.onnx")


def test_a_dump_is_onnx_text_for_each_pass_that_edits(tmp_path):
    source = save_model(tmp_path, RELU)
    ortopt(source, "-o", tmp_path / "out.onnx", "--passes", "simplify,fuse", "--dump", tmp_path / "dump")
    dumps = {path.name: onnx.parser.parse_model(path.read_text()) for path in (tmp_path / "dump").iterdir()}
    assert {name: len(model.graph.node) for name, model in dumps.items()} == {
        "00-source.onnxtxt": 2,
        "01-simplify.onnxtxt": 1,
    }


def test_the_reference_and_the_schema_are_current():
    advice = "run `make reference`"
    assert ortopt("passes", "--markdown").stdout == (ROOT / "docs" / "passes.md").read_text(), advice
    assert ortopt("passes", "--json").stdout == (ROOT / "configs" / "pipeline.schema.json").read_text(), advice


def test_the_schema_accepts_the_presets_and_the_manual_and_rejects_a_typo(tmp_path):
    validator = jsonschema.Draft7Validator(json.loads(ortopt("passes", "--json").stdout))
    examples = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "pipelines.md").read_text(), re.DOTALL)
    presets = [path.read_text() for path in (ROOT / "configs").glob("*.json") if "schema" not in path.name]
    assert examples and presets
    for text in examples + presets:
        validator.validate(json.loads(text))
        (tmp_path / "p.json").write_text(text)
        validator.validate(json.loads(ortopt("--pipeline", tmp_path / "p.json", "--print-pipeline").stdout))
    assert not validator.is_valid({"passes": [{"pass": "fuse", "skip": ["atention"]}]})


@pytest.fixture
def hostile(tmp_path):
    """A model whose names are markup and terminal commands, and where a fusion is declined."""
    model = onnx.parser.parse_model(NEARLY_GELU)
    for index, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{index}"
    model.graph.node.append(onnx.helper.make_node(HOSTILE, ["y"], [HOSTILE], domain="custom"))
    model.opset_import.append(onnx.helper.make_opsetid("custom", 1))
    model.graph.output.append(onnx.helper.make_tensor_value_info(HOSTILE, onnx.TensorProto.FLOAT, [HOSTILE]))
    onnx.save(model, tmp_path / "<b>.onnx")
    return tmp_path / "<b>.onnx"


def test_names_never_reach_the_terminal_raw(hostile, tmp_path):
    plain = save_model(tmp_path, RELU)
    for arguments in (
        [hostile, "-o", tmp_path / "out.onnx", "--explain"],
        ["inspect", hostile],
        ["inspect", hostile, "--text"],
        ["inspect", hostile, "--json"],
        ["diff", plain, hostile],
        ["extract", hostile, "-o", tmp_path / "out.onnx", "--outputs", HOSTILE + "!"],
    ):
        done = ortopt(*arguments, status=None)
        assert "\x1b" not in done.stdout + done.stderr
        assert "[2J" in done.stdout + done.stderr


def test_the_json_report_holds_the_counts_and_the_block(gpt2_tiny, tmp_path):
    ortopt(gpt2_tiny, "-o", tmp_path / "out.onnx", "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["after"]["nodes"] == count_operators(tmp_path / "out.onnx").total()
    assert report["after"]["bytes"] == (tmp_path / "out.onnx").stat().st_size
    assert report["block_before"]["repeats"] == report["block_after"]["repeats"] == 2
    assert [node["op"] for node in report["block_before"]["nodes"]].count("Softmax") == 1


@pytest.mark.parametrize("option", ["--passes", "--pipeline", "--target"])
def test_an_empty_value_does_not_stand_for_the_default(gpt2_tiny, tmp_path, option):
    assert "is empty" in ortopt(gpt2_tiny, "-o", tmp_path / "out.onnx", option, "", status=2).stderr


def test_the_page_holds_names_as_text(hostile, tmp_path):
    ortopt(hostile, "-o", tmp_path / "out.onnx", "--report", tmp_path / "r.html")
    assert_names_are_text((tmp_path / "r.html").read_text())


def assert_names_are_text(page):
    assert "<title>ortopt: &lt;b&gt;.onnx</title>" in page
    assert "&lt;script&gt;" in page
    assert not {"script", "img", "link", "a"} & set(re.findall(r"<(\w+)", page))


@pytest.mark.skipif(not shutil.which("chromium"), reason="the report is not tested in a browser; install chromium")
def test_the_page_shows_names_as_text_in_a_browser(hostile, tmp_path):
    ortopt(hostile, "-o", tmp_path / "out.onnx", "--report", tmp_path / "r.html")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [*browser, *offline, "--dump-dom", (tmp_path / "r.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert_names_are_text(page)
    assert re.findall(r'<section id="(\w+)"', page) == ["passes", "bytes", "operators", "declined", "block"]
    assert page.count("<svg") == 2


def test_ctrl_c_during_long_work_cleans_up_and_progress_shows_on_a_terminal(tmp_path):
    source, scratch = save_model(tmp_path, ENDLESS), tmp_path / "scratch"
    scratch.mkdir()
    terminal, screen = pty.openpty()
    command = [ORTOPT, source, "-o", tmp_path / "out.onnx", "--verify", "--timeout", "60"]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    # A shell makes its background jobs ignore Ctrl-C, and ortopt would respect that.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=screen, env=environment, preexec_fn=listen) as process:
        os.close(screen)
        shown = b""
        while b"verifying" not in shown or not any(scratch.iterdir()):
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    os.close(terminal)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model.onnx", "scratch"]


def test_no_library_is_loaded_from_the_working_directory(tmp_path):
    (tmp_path / "libm.so.6").write_text("came with a downloaded model")
    assert subprocess.run([ORTOPT, "--version"], cwd=tmp_path, capture_output=True).returncode == 0
