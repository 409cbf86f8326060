# .venv-ort116/: the oldest supported ONNX Runtime. It has no build for Python 3.12 or later, so it brings its own.
channels:
  - conda-forge
dependencies:
  - python 3.11.*
  - onnxruntime ==1.16.3 *cpu
  - numpy 1.*
