import shutil
from pathlib import Path

import pytest

from harness import GPT2_TINY, RUNTIMES


@pytest.fixture(params=RUNTIMES, ids=repr)
def runtime(request):
    """Runs the test once for each release of ONNX Runtime."""
    return request.param


@pytest.fixture
def gpt2_tiny(tmp_path):
    """A copy of the sample model, so that results land in the test's own folder."""
    return Path(shutil.copy(GPT2_TINY, tmp_path))


def pytest_sessionfinish():
    for runtime in RUNTIMES:
        runtime.close()
