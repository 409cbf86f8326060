"""Reading and writing each layout of weights, and what is said about files that cannot be used."""

import gzip
import io
import pickle
import resource
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from weight_files import (
    FEED,
    contents,
    copy,
    expected_output,
    make_model,
    make_weights,
    move_out,
    point_at,
    save_weights,
)

from harness import NEWEST, RUNTIMES, assert_same_outputs, normal, save_model

WEIGHTS = make_weights([300, 300_000, 10, 2_000, 1_001])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def assert_computes(model, weights=WEIGHTS, runtimes=(NEWEST,)):
    for runtime in runtimes:
        np.testing.assert_array_equal(runtime.run(model, FEED)["y"], expected_output(weights))


def places(model):
    """The location and offset of each external initializer."""
    tensors = onnx.load(model, load_external_data=False).graph.initializer
    entries = {tensor.name: {e.key: e.value for e in tensor.external_data} for tensor in tensors}
    return {name: (entry["location"], int(entry["offset"])) for name, entry in entries.items() if entry}


@pytest.mark.parametrize(
    ("locations", "reshard", "suffixes"),
    [
        ([], None, []),
        (["a.bin", "sub/b.bin"], None, [""]),
        (["m.onnx_data", "m.onnx_data_1", "m.onnx_data_2"], None, ["", "_1", "_2"]),
        (["a.bin"], {"layout": "inline"}, []),
        ([], {}, [""]),
        ([], {"size_threshold": "10MB"}, []),
        ([], {"max_shard_size": "16KB"}, ["", "_1", "_2"]),
        ([], {"layout": "file-per-tensor", "size_threshold": 0}, [".w0", ".w1", ".w2", ".w3", ".w4"]),
    ],
)
def test_layouts(tmp_path, locations, reshard, suffixes):
    result = tmp_path / "out" / "r.onnx"
    copy(save_weights(tmp_path / "m.onnx", WEIGHTS, locations), result, reshard)
    assert list(contents(result.parent)) == ["r.onnx", *(f"r.onnx_data{suffix}" for suffix in suffixes)]
    assert_computes(result, runtimes=RUNTIMES)
    onnx.checker.check_model(result, full_check=True)
    for name, (_, offset) in places(result).items():
        assert offset % (65536 if name == "w1" else 64) == 0


def test_shards_keep_to_their_size_except_for_a_larger_tensor(tmp_path):
    done = copy(save_weights(tmp_path / "m.onnx", WEIGHTS), tmp_path / "r.onnx", {"max_shard_size": 12_004})
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("r.onnx_data*"))]
    assert sizes == [1_200, 1_200_000, 12_004]
    assert "'w1' gets a shard larger" in done.stdout


def test_a_shard_size_needs_shards(tmp_path):
    source = save_weights(tmp_path / "m.onnx", WEIGHTS)
    done = copy(source, tmp_path / "r.onnx", {"layout": "inline", "max_shard_size": "1GB"}, status=None)
    assert done.returncode != 0
    assert "goes only with the layout 'shards'" in done.stderr


def test_tensor_names_do_not_become_paths(tmp_path):
    names = ["../up", "/a/b", "/a\\b", "A.", "a.", "x..y", "é" * 300]
    weights = dict(zip(names, make_weights([300] * len(names)).values(), strict=True))
    result = tmp_path / "out" / "r.onnx"
    copy(save_weights(tmp_path / "m.onnx", weights), result, {"layout": "file-per-tensor"})
    assert len({path.name.lower() for path in result.parent.iterdir()}) == len(names) + 1
    assert_computes(result, weights)
    onnx.load(result)


def test_equal_tensors_are_stored_once(tmp_path):
    weights = {name: normal(100_000) for name in "abcde"}
    weights["c"][1_234] = weights["d"][1_234] = weights["e"][1_235] = 7
    copy(save_weights(tmp_path / "m.onnx", weights), tmp_path / "r.onnx", {})
    at = places(tmp_path / "r.onnx")
    assert at["a"] == at["b"] and at["c"] == at["d"]
    assert (tmp_path / "r.onnx_data").stat().st_size == 3 * 400_000
    assert_computes(tmp_path / "r.onnx", weights, RUNTIMES)


def test_what_runtimes_need_inline_stays_inline(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[1,1,2,2] x, bool c) => (float[?,?] y, float[?,?,?,?] z, float[?] e, float[2] f, float[2] b)
          <int64[2] shape = {4, 1}, float[4] scales = {1, 1, 2, 2}, float[0] empty = {}, float half = {0.5}> {
          r = Reshape(x, shape)
          filled = ConstantOfShape<value = float[1] {3}>(shape)
          y = Add(r, filled)
          big = Resize(x, , scales)
          z = Mul(big, half)
          e = Neg(empty)
          total = ReduceSum<keepdims = 0>(x)
          f = local.Scale(total)
          b = If(c) <then_branch = t () => (float[2] o) <float[2] k = {1, 2}> { o = Neg(k) },
                     else_branch = u () => (float[2] o) { k = Constant<value = float[2] {5, 6}>()  o = Neg(k) }>
        }
        <domain: "local", opset_import: ["" : 17]>
        Scale (v) => (w) { k = Constant<value = float[2] {3, 4}>()  w = Mul(v, k) }"""
    source, result = save_model(tmp_path, text), tmp_path / "r.onnx"
    copy(source, result, {"layout": "file-per-tensor", "size_threshold": 0})
    assert set(places(result)) == {"half"}
    assert len(list(tmp_path.glob("r.onnx_data*"))) == 4
    assert_same_outputs(source, result, [{"x": normal(1, 1, 2, 2), "c": np.array(c)} for c in (True, False)])


def test_thousands_of_files_need_few_descriptors(tmp_path):
    weights = make_weights([256] * 2_000)
    source = save_weights(tmp_path / "in" / "m.onnx", weights, list(weights))
    result = tmp_path / "out" / "r.onnx"
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # noqa: E731
    copy(source, result, {"layout": "file-per-tensor"}, preexec_fn=limit)
    assert len(list(result.parent.iterdir())) == 2_001
    assert_computes(result, weights)


def relocate(model_path, location):
    model = onnx.load(model_path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    model_path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["sub\\w.bin", ".\\sub\\w.bin", "./sub/../sub/w.bin"])
def test_other_spellings_of_a_location(tmp_path, location):
    source = save_weights(tmp_path / "m.onnx", WEIGHTS, ["sub/w.bin"])
    relocate(source, location)
    copy(source, tmp_path / "r.onnx")
    assert_computes(tmp_path / "r.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "..\\w.bin", "ABSOLUTE", "C:\\w.bin", "link", "up/w.bin"])
def test_a_location_outside_the_folder_is_refused(tmp_path, location):
    source = save_weights(tmp_path / "model" / "m.onnx", WEIGHTS, ["../w.bin"])
    (source.parent / "link").symlink_to("../w.bin")
    (source.parent / "up").symlink_to("..")
    relocate(source, location.replace("ABSOLUTE", str(tmp_path / "w.bin")))
    assert "outside the model's folder" in copy(source, tmp_path / "out" / "r.onnx", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_a_hugging_face_cache_is_read_and_never_written(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "0123abc" / "onnx"
    source = save_weights(snapshot / "m.onnx", WEIGHTS, ["m.onnx_data"])
    blobs.mkdir()
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / f"f00{index}")
        path.symlink_to(f"../../../blobs/f00{index}")
    before = contents(blobs)
    for result in (tmp_path / "r.onnx", source):
        copy(source, result)
        assert_computes(result)
    assert contents(blobs) == before
    assert list(contents(snapshot)) == ["m.onnx", "m.onnx_data"]


def test_blobs_that_a_caches_repositories_share_are_read(tmp_path):
    shared, repository = tmp_path / "blobs", tmp_path / "models--someone--tiny"
    source = save_weights(repository / "snapshots" / "0123abc" / "m.onnx", WEIGHTS, ["m.onnx_data"])
    (repository / "blobs").mkdir()
    for prefix, path in zip(["0a", "f3"], list(source.parent.iterdir()), strict=True):
        (shared / prefix).mkdir(parents=True)
        path.rename(shared / prefix / "hash")
        (repository / "blobs" / prefix).symlink_to(f"../../blobs/{prefix}/hash")
        path.symlink_to(f"../../blobs/{prefix}")
    assert "outside the model's folder" in copy(source, tmp_path / "r.onnx", status=1).stderr
    (shared / ".huggingface-shared-blobs").write_text("1")
    copy(source, tmp_path / "r.onnx")
    assert_computes(tmp_path / "r.onnx")


def test_all_unusable_data_files_are_listed(tmp_path):
    source = save_weights(tmp_path / "m.onnx", make_weights([300, 300, 300, 4, 300, 300]), list("abcdef"))
    (tmp_path / "a").unlink()
    (tmp_path / "b").unlink()
    (tmp_path / "c").write_bytes(b"x" * 1_203)
    (tmp_path / "d").write_bytes(LFS_POINTER)  # Longer than the tensor.
    (tmp_path / "e").write_text("<!DOCTYPE html>" + "<p>Not found" * 1_000)
    error = copy(source, tmp_path / "r.onnx", status=1).stderr
    for part in ("'a' is missing", "'b' is missing", "'c' is truncated", "'d' is a Git LFS", "'e' is a web page"):
        assert part in error
    assert "'f'" not in error


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, b"x" * 100)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "called"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n<!doctype html><html></html>", "web page"),
        (zipped("model.onnx"), "is a zip archive"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}, 2), "PyTorch checkpoint"),
        (gzip.compress(b"x" * 100), "gzip"),
        (b"\x38\0\0\0\0\0\0\0" + b'{"w":{"dtype":"F32"}}', "safetensors"),
        (b"Entry not found", "not an ONNX model"),
        (make_model(WEIGHTS).SerializeToString()[:600_000], "is truncated"),
        (make_model(WEIGHTS).SerializeToString()[:-6], "truncated"),  # Between the graph and the opsets.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_called_what_they_are(tmp_path, data, called):
    (tmp_path / "m.onnx").write_bytes(data)
    error = copy(tmp_path / "m.onnx", tmp_path / "r.onnx", status=1).stderr
    assert called in error and "m.onnx" in error


def test_an_ort_file_is_called_that(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    onnxruntime.InferenceSession(save_weights(tmp_path / "m.onnx", WEIGHTS), options, ["CPUExecutionProvider"])
    assert ".ort format" in copy(tmp_path / "m.ort", tmp_path / "r.onnx", status=1).stderr


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"offset": -4}, "is not a size"), ({"offset": 2**63 - 1}, "is not a size"), ({"length": 8}, "takes 1200")],
)
def test_a_wrong_range_is_refused(tmp_path, entries, message):
    model = make_model(make_weights([300]))
    move_out(model.graph.initializer[0], tmp_path, "w.bin")
    point_at(model.graph.initializer[0], location="w.bin", **entries)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    error = copy(tmp_path / "m.onnx", tmp_path / "r.onnx", status=1).stderr
    assert "tensor 'w0'" in error and message in error


def field_header(number, size):
    length = bytes(size >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)) + bytes([size >> 28])
    return bytes([number << 3 | 2]) + length


def test_a_single_file_above_2_gib_is_rescued(tmp_path):
    """The file is sparse. Its two tables are equal, so the result holds only one."""
    rows, columns = 2**18 + 1, 1_024
    size = rows * columns * 4
    source = save_model(
        tmp_path,
        """<ir_version: 8, opset_import: ["" : 17]>
        g (int64[2] i) => (float[2,1024] y) { p = Gather(a, i)  q = Gather(b, i)  y = Add(p, q) }""",
    )
    ends = normal(2, columns)
    with source.open("r+b") as file:
        file.seek(0, io.SEEK_END)
        heads = [onnx.TensorProto(name=name, dims=[rows, columns], data_type=1).SerializeToString() for name in "ab"]
        heads = [field_header(5, len(head) + 6 + size) + head + field_header(9, size) for head in heads]
        file.write(field_header(7, sum(len(head) + size for head in heads)))  # Protobuf merges it into the graph.
        for head in heads:
            file.write(head + ends[0].tobytes())
            file.seek(size - ends.nbytes, io.SEEK_CUR)
            file.write(ends[1].tobytes())
    assert source.stat().st_size > 2**31

    result = tmp_path / "r.onnx"
    copy(source, result)
    got = NEWEST.run(result, {"i": np.array([0, rows - 1])})["y"]
    source.unlink()
    result.with_name("r.onnx_data").unlink()
    np.testing.assert_array_equal(got, 2 * ends)
