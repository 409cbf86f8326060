# .venv-bench/, together with bench.txt. PyTorch comes from conda-forge because PyPI's build pulls in all of CUDA.
channels:
  - conda-forge
dependencies:
  - python 3.11.*
  - pip
  - pytorch-cpu 2.9.* cpu_generic*
  - torchvision
  - time
