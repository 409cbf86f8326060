"""optimize_many on threads, processes and a Dask cluster."""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

import ortopt
from harness import GPT2_TINY, save_model

NAMES = [f"part-{index % 2}/model-{index}.onnx" for index in range(6)]


@pytest.fixture
def models(tmp_path):
    for name in NAMES:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(GPT2_TINY, tmp_path / "in" / name)
    (tmp_path / "in/part-0/config.json").write_text("{}")
    return tmp_path / "in"


def states(batch):
    return sorted(item["state"] for item in batch["models"])


def die_once(marker, model):
    """A pass that kills its own worker, the first time that any runs it."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    marker.write_text(str(os.getpid()))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_bad_model_stops_no_other_and_a_rerun_skips(models, tmp_path):
    (models / "bad.onnx").write_text("<html>")
    batch = ortopt.optimize_many(models, tmp_path / "out", pipeline="simplify")
    assert states(batch) == ["failed"] + ["optimized"] * 6
    assert "bad.onnx" in batch["models"][0]["message"]
    assert batch["copied"] == [str(tmp_path / "out/part-0/config.json")]
    assert (
        states(ortopt.optimize_many([models], tmp_path / "out", pipeline="simplify")) == ["failed"] + ["up to date"] * 6
    )


def test_what_the_command_would_say_is_a_warning(tmp_path):
    text = '<ir_version: 8, opset_import: ["" : 17, "my" : 1]> g (float[2] x) => (float[2] y) { y = my.Op(x) }'
    workflow = tmp_path / "olive.json"
    workflow.write_text('{"passes": {"export": {"type": "OnnxConversion"}, "tidy": {"type": "OnnxPeepholeOptimizer"}}}')
    with pytest.warns(ortopt.ModelWarning) as caught:
        ortopt.optimize_many(save_model(tmp_path, text), tmp_path / "out", pipeline=workflow, verify=True)
    messages = " ".join(str(warning.message) for warning in caught).lower()
    assert "export" in messages and "not verified" in messages


def test_steps_from_an_iterator_run_on_every_model(models, tmp_path):
    batch = ortopt.optimize_many(models, tmp_path / "out", pipeline=iter(["simplify"]))
    assert [item["nodes_after"] < item["nodes_before"] for item in batch["models"]] == [True] * 6


def test_a_wrong_pipeline_is_one_error(models, tmp_path):
    with pytest.raises(ortopt.PipelineError):
        ortopt.optimize_many(models, tmp_path / "out", pipeline=["simplfy"])


def test_an_executor_that_loses_a_worker_gives_failures(models, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        pipeline = [partial(die_once, tmp_path / "killed")]
        batch = ortopt.optimize_many(models, tmp_path / "out", pipeline=pipeline, executor=executor)
    assert states(batch) == ["failed"] * 6
    assert "BrokenProcessPool" in batch["models"][0]["message"]


def test_a_dask_cluster_survives_a_killed_worker(models, tmp_path):
    marker = tmp_path / "killed"
    pipeline = [*ortopt.steps_of("simplify"), partial(die_once, marker)]
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path / "dask"),
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = client.run(os.getpid).values()
        batch = ortopt.optimize_many(
            models, tmp_path / "out", pipeline=pipeline, executor=client.get_executor(pure=False)
        )
    assert int(marker.read_text()) in workers
    assert states(batch) == ["optimized"] * 6
    ortopt.optimize(GPT2_TINY, tmp_path / "want.onnx", pipeline=ortopt.steps_of("simplify"))
    assert {Path(item["output"]).read_bytes() for item in batch["models"]} == {(tmp_path / "want.onnx").read_bytes()}
