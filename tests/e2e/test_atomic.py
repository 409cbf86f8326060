"""Whatever happens to the writer, the output is a whole model and no other file is harmed."""

import fcntl
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from weight_files import FEED, contents, copy, expected_output, make_weights, save_weights

from harness import GPT2_TINY, NEWEST, ortopt

# The first is large enough for the kernel to copy. The old shards hold other tensors than the new ones of their name.
SIZES = [40_000, 300, 20_000, 500]
NEW, OLD = make_weights(SIZES, seed=1), make_weights(SIZES, seed=2)
SHARDS = ["m.onnx_data", "m.onnx_data_1"]


@pytest.fixture(scope="module")
def with_faults(tmp_path_factory):
    """Gives the environment for a run under file_faults.c."""
    library = tmp_path_factory.mktemp("faults") / "file_faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("file_faults.c")], check=True)
    return lambda **faults: os.environ | {"LD_PRELOAD": str(library)} | {k: str(v) for k, v in faults.items()}


def computes(model, weights):
    return np.array_equal(NEWEST.run(model, FEED)["y"], expected_output(weights))


def set_up(folder, scenario):
    """Returns the source and the output."""
    shutil.rmtree(folder, ignore_errors=True)
    source, result = folder / "in" / "m.onnx", folder / "out" / "m.onnx"
    result.parent.mkdir(parents=True)
    if scenario == "in place":
        return save_weights(result, NEW, SHARDS), result
    if scenario != "new":
        save_weights(result, OLD, SHARDS if scenario == "existing" else [])
    return save_weights(source, NEW, SHARDS), result


def list_operations(source, result, with_faults, log, **faults):
    copy(source, result, env=with_faults(FAULT_LOG=log, **faults))
    return [tuple(line.split(" ", 1)) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("kind", ["kill", "full"])
@pytest.mark.parametrize("scenario", ["new", "existing", "in place"])
def test_stopping_at_every_file_operation_leaves_a_whole_model(tmp_path, with_faults, scenario, kind):
    source, result = set_up(tmp_path / "run", scenario)
    operations = list_operations(source, result, with_faults, tmp_path / "log")
    assert {"open", "pwrite", "rename"} <= {name for name, _ in operations}
    finished = contents(result.parent)
    assert list(finished) == ["m.onnx", *SHARDS]

    replaced = set()
    for step, operation in enumerate(operations):
        set_up(tmp_path / "run", scenario)
        before = contents(result.parent)
        done = copy(source, result, status=None, env=with_faults(FAULT_AT=step, FAULT_KIND=kind))
        assert done.returncode in ([-signal.SIGKILL] if kind == "kill" else [0, 1]), operation
        is_new = result.exists() and result.read_bytes() != before.get("m.onnx")
        replaced.add(is_new)
        if is_new or scenario != "new":
            assert computes(result, NEW if is_new or scenario == "in place" else OLD), operation
        if done.returncode == 1:
            assert "No space left" in done.stderr, operation
            assert "The new model is whole" in done.stderr if is_new else contents(result.parent) == before, operation
        if contents(result.parent) not in (before, finished):
            copy(source, result)
            assert contents(result.parent) == finished, f"the next run did not clear up after {operation}"
    assert replaced == {False, True}


@pytest.mark.parametrize("scenario", ["existing", "existing inline", "in place"])
@pytest.mark.parametrize("faults", [{}, {"FAULT_BARE": 1}], ids=["usual", "bare file system"])
def test_everything_is_flushed_before_the_old_model_goes(tmp_path, with_faults, scenario, faults):
    source, result = set_up(tmp_path / "run", scenario)
    operations = list_operations(source, result, with_faults, tmp_path / "log", **faults)
    first_rename = [name for name, _ in operations].index("rename")
    dirty = set()
    for name, path in operations[:first_rename]:
        if name in ("open", "pwrite"):
            dirty.add(path)
        elif name == "fsync":
            dirty.discard(path)
    assert not dirty
    assert ("fsync", str(result.parent)) in operations[first_rename:]
    assert computes(result, NEW)
    assert list(contents(result.parent)) == ["m.onnx", *SHARDS]


def test_a_limit_on_file_size_is_an_error_and_not_a_signal(tmp_path):
    source, result = set_up(tmp_path, "existing")
    before = contents(result.parent)
    done = copy(source, result, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9_000, 9_000)))
    assert "File too large" in done.stderr
    assert contents(result.parent) == before


@pytest.mark.parametrize("external", [False, True])
def test_a_source_that_shrinks_at_any_read_gives_an_error_and_no_result(tmp_path, with_faults, external):
    source, result = tmp_path / "m.onnx", tmp_path / "out" / "m.onnx"
    model = onnx.load(GPT2_TINY)
    onnx.save(model, source, save_as_external_data=external, location="data", size_threshold=0, convert_attribute=True)
    victim = tmp_path / "data" if external else source
    whole = victim.read_bytes()
    read = 0
    while True:
        victim.write_bytes(whole)
        done = ortopt(source, "-o", result, status=None, env=with_faults(CUT_FILE=victim, CUT_AT=read))
        if victim.stat().st_size == len(whole):
            break
        assert done.returncode == 1 and victim.name in done.stderr, (read, done.stderr)
        assert not result.parent.exists()
        read += 1 + read // 4
    assert read > 10 and done.returncode == 0


def test_a_second_run_gives_the_same_files(tmp_path):
    source, result = set_up(tmp_path, "new")
    copy(source, result)
    first = contents(result.parent)
    copy(source, result)
    assert contents(result.parent) == first
    result.unlink()
    ours = "user.ortopt.model" in os.listxattr(result.parent / SHARDS[0])  # Not every file system keeps the mark.
    copy(source, result)
    assert (contents(result.parent) == first) == ours


def test_data_whose_model_was_moved_away_is_kept(tmp_path):
    source, result = set_up(tmp_path, "existing")
    result.rename(tmp_path / "elsewhere.onnx")
    theirs = contents(result.parent)
    for _ in range(2):
        copy(source, result)
        assert computes(result, NEW)
        assert theirs.items() <= contents(result.parent).items()
        assert len(contents(result.parent)) == 5


def test_only_our_own_stale_files_are_deleted(tmp_path):
    source, result = set_up(tmp_path, "new")
    save_weights(result, OLD, ["weights.bin", "m.onnx_data_7"])
    theirs = {name: data for name, data in contents(result.parent).items() if name != "m.onnx"}
    copy(source, result)
    ours = "user.ortopt.model" in os.listxattr(result.parent / SHARDS[1])  # Not every file system keeps the mark.
    copy(source, result, {"layout": "one-file"})
    after = contents(result.parent)
    assert set(after) == {"m.onnx", "m.onnx_data", *theirs, *([] if ours else [SHARDS[1]])}
    assert theirs.items() <= after.items()


def test_data_that_the_source_needs_keeps_its_name(tmp_path):
    source = save_weights(tmp_path / "renamed.pb", NEW, SHARDS)
    before = contents(tmp_path)
    copy(source, tmp_path / "m.onnx")
    assert before.items() <= contents(tmp_path).items()
    assert computes(tmp_path / "m.onnx", NEW)


def test_data_that_a_backup_needs_is_kept(tmp_path):
    source, result = set_up(tmp_path, "existing")
    backup = Path(shutil.copy(result, result.with_name("m.onnx.bak")))
    for _ in range(2):
        copy(source, result)
        assert computes(result, NEW)
        assert computes(backup, OLD)
        assert len(contents(result.parent)) == 6


def test_the_sources_data_file_is_refused_as_output(tmp_path):
    source = save_weights(tmp_path / "m.onnx", NEW, ["data.onnx"])
    before = contents(tmp_path)
    assert "the input needs that file" in copy(source, tmp_path / "data.onnx", status=1).stderr
    assert contents(tmp_path) == before


def test_a_pipe_is_not_replaced(tmp_path):
    source, result = set_up(tmp_path, "new")
    os.mkfifo(result)
    assert "pipe" in copy(source, result, status=1).stderr
    assert result.is_fifo()


def test_a_private_model_stays_private(tmp_path):
    _, result = set_up(tmp_path, "in place")
    result.chmod(0o600)
    copy(result, result)
    assert {path.stat().st_mode & 0o777 for path in result.parent.iterdir()} == {0o600}


def test_two_runs_do_not_write_one_output(tmp_path):
    source, result = set_up(tmp_path, "existing")
    staging = result.with_name(".m.onnx.ortopt")
    staging.mkdir()
    other_run = os.open(staging, os.O_RDONLY)
    fcntl.flock(other_run, fcntl.LOCK_EX)
    assert "another run is writing it" in copy(source, result, status=1).stderr
    os.close(other_run)
    assert staging.is_dir()
    assert computes(result, OLD)
