# The libraries and build tools that `make` installs into .deps/.
channels:
  - conda-forge
dependencies:
  - libonnx 1.22.*
  - libprotobuf
  - libabseil
  - nlohmann_json
  - cli11
  - catch2 3.*
  - xxhash
  - eigen
  - libhwy 1.*
  - miniz
  - cmake
  - ninja
  - ccache
