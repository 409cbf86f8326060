# .venv-clang/: the compiler for `make fuzz` and `make sanitize`, with libFuzzer, the sanitizers and their symbolizer.
channels:
  - conda-forge
dependencies:
  - clangxx 20.*
  - compiler-rt 20.*
  - lld 20.*
  - llvm-tools 20.*
