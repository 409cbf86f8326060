"""Many models in one run."""

import json
import shutil

import onnx
import pytest

from harness import assert_same_outputs, normal, ortopt, save_model

MODEL = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[N,32] x) => (float[N,32] y) { same = Identity(x) y = MatMul(same, w) }"""


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if ".ortopt" not in path.parts)


def states(*arguments, status=0):
    report = json.loads(ortopt(*arguments, "--json", status=status).stdout)
    return [model["state"] for model in report["models"]]


@pytest.fixture
def export(tmp_path):
    """A folder as optimum writes one, with external data and another framework's weights."""
    folder = tmp_path / "export"
    (folder / "onnx").mkdir(parents=True)
    save_model(folder, MODEL, {"w": normal(32, 32)}, "encoder.onnx")
    model = onnx.load(folder / "encoder.onnx")
    onnx.save(model, folder / "onnx" / "decoder.onnx", save_as_external_data=True, location="weights.bin")
    for name in ("config.json", "merges.txt", "pytorch_model.bin"):
        (folder / name).write_text(name)
    return folder


def test_a_batch_keeps_the_layout_and_the_configs_and_survives_a_bad_model(export, tmp_path):
    (tmp_path / "bad.onnx").write_text("<html>")
    out = tmp_path / "out"
    done = ortopt(tmp_path / "bad.onnx", export, "-o", out, "--jobs", 2, status=1)
    assert "2 optimized, 1 failed" in done.stdout
    assert "bad.onnx" in done.stderr
    assert files_in(out) == [
        "config.json",
        "encoder.onnx",
        "merges.txt",
        "onnx/decoder.onnx",
        "onnx/decoder.onnx_data",
        "ortopt-report.json",
    ]
    assert (out / "merges.txt").read_text() == "merges.txt"
    report = json.loads((out / "ortopt-report.json").read_text())
    assert [model.get("nodes_after") for model in report["models"]] == [None, 1, 1]
    assert_same_outputs(export / "onnx" / "decoder.onnx", out / "onnx" / "decoder.onnx")


def test_a_rerun_redoes_only_what_changed(export):
    out, done, same = export / "optimized", "optimized", "up to date"
    assert states(export, "-o", out) == [done, done]
    assert states(export, "-o", out) == [same, same]
    (export / "onnx" / "weights.bin").write_bytes(normal(32, 32, seed=1).tobytes())
    assert states(export, "-o", out) == [same, done]
    (out / "onnx" / "decoder.onnx_data").unlink()
    assert states(export, "-o", out) == [same, done]
    assert states(export, "-o", out, "--force") == [done, done]
    assert states(export, "-o", out, "--target", "onnx") == [done, done]
    assert states(export, "-o", out, "--target", "onnx", "--verify", "--jobs", 2) == [done, done]


def test_several_folders_each_get_their_own_and_clashes_are_refused(export, tmp_path):
    other = shutil.copytree(export, tmp_path / "other")
    out = tmp_path / "out"
    assert "would both become" in ortopt(export / "encoder.onnx", other / "encoder.onnx", "-o", out, status=1).stderr
    assert "overwrite its input" in ortopt(export, "-o", export, status=1).stderr
    assert not out.exists()
    ortopt(export, f"{other}/", "-o", out)
    assert {"export/encoder.onnx", "other/onnx/decoder.onnx", "other/config.json"} <= set(files_in(out))


def test_links_are_copied_from_a_hugging_face_cache_and_not_from_elsewhere(export, tmp_path):
    snapshot = tmp_path / "cache" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(export, tmp_path / "cache" / "blobs")
    for name in ("encoder.onnx", "config.json"):
        (snapshot / name).symlink_to(blobs / name)
    (snapshot / "vocab.txt").symlink_to(export / "merges.txt")
    assert "vocab.txt was not copied" in ortopt(snapshot, "-o", tmp_path / "out").stderr
    assert files_in(tmp_path / "out") == ["config.json", "encoder.onnx", "ortopt-report.json"]
    assert not (tmp_path / "out" / "config.json").is_symlink()


@pytest.mark.parametrize("marked", [True, False])
def test_configs_are_copied_from_the_blobs_that_a_cache_shares(export, tmp_path, marked):
    snapshot = tmp_path / "hub" / "repository" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    blobs = shutil.copytree(export, tmp_path / "hub" / "blobs")
    if marked:
        (blobs / ".huggingface-shared-blobs").touch()
    for name in ("encoder.onnx", "config.json"):
        (snapshot / name).symlink_to(blobs / name)
    ortopt(snapshot, "-o", tmp_path / "out")
    assert (tmp_path / "out" / "config.json").exists() == marked


def test_only_known_configs_are_copied_and_they_stay_as_private_as_they_were(export, tmp_path):
    for name in ("credentials.json", "db_config.json", "secrets.yaml", "README.md", "spiece.model"):
        (export / name).write_text(name)
    (export / "config.json").chmod(0o600)
    out = tmp_path / "out"
    assert "credentials.json, db_config.json, secrets.yaml" in ortopt(export, "-o", out).stderr
    others = [name for name in files_in(out) if "onnx" not in name]
    assert others == ["config.json", "merges.txt", "ortopt-report.json", "spiece.model"]
    assert (out / "config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("folder", ["export", "out"])
def test_the_report_does_not_overwrite_a_config(export, tmp_path, folder):
    done = ortopt(export, "-o", tmp_path / "out", "--report", tmp_path / folder / "config.json", status=1)
    assert "the report would overwrite" in done.stderr
    assert (export / "config.json").read_text() == "config.json"
    assert not (tmp_path / "out").exists()


def test_the_report_says_which_runtime_each_source_needs(export, tmp_path):
    ortopt(export, "-o", tmp_path / "out")
    models = json.loads((tmp_path / "out" / "ortopt-report.json").read_text())["models"]
    assert [model["report"]["before"]["oldest_runtime"] for model in models] == ["1.16"] * 2
