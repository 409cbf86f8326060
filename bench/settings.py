"""What every suite is told."""

import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORTOPT = ROOT / "build" / "bin" / "ortopt"
WARM_CALL = ORTOPT.with_name("warm_call")
TINY = ROOT / "models" / "gpt2-tiny.onnx"
TOOLS = Path(sys.executable).parent  # The benchmark's environment.


@dataclass(frozen=True)
class Settings:
    scratch: Path  # Deleted after the run.
    small: bool  # Small models throughout, to check that the benchmark works.
    limit_seconds: float  # For each timed run of a peer.
    case_folders: list[Path]
