"""Counts how often `ortopt check` agrees with ONNX Runtime on whether a model loads.

python -m tests.soak.check [FOLDER...] tries ONNX's backend node tests, and each model.onnx under the folders.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from models.runtime import RunError, Runtime
from tests.e2e.backend_cases import backend_cases
from tests.e2e.harness import NEWEST, OLDEST, ortopt


def backend_models(folder: Path) -> Iterator[Path]:
    for case in backend_cases():
        assert case.model
        onnx.save(case.model, folder / f"{case.name}.onnx")
        yield folder / f"{case.name}.onnx"


def disagreement(model: Path, runtime: Runtime, target: str) -> str:
    """Empty if they agree."""
    done = ortopt("check", model, "--target", target, "--provider", "cpu", "--json", status=None)
    problems = json.loads(done.stdout)["problems"]
    try:
        runtime.run_all(model, [])
    except RunError as error:
        return "" if problems else f"missed: {error}"
    return f"loads, but {problems[0]['place']}: {problems[0]['message']}" if problems else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        models = [path for folder in parser.parse_args().folders for path in sorted(folder.rglob("model.onnx"))]
        models += backend_models(Path(scratch))
        for runtime, target in ((OLDEST, "ort-1.16"), (NEWEST, "ort")):
            found = {model: why for model in models if (why := disagreement(model, runtime, target))}
            for model, why in found.items():
                print(f"{target} {model.parent.name}/{model.name}: {' '.join(why.split())[:400]}")
            print(f"{runtime}: agrees on {len(models) - len(found)} of {len(models)} models")
            runtime.close()


if __name__ == "__main__":
    main()
