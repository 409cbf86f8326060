# Defines ortopt::ortopt. The library is static, so its own libraries are found too, by default where it was built.
include(CMakeFindDependencyMacro)

set(ortopt_saved_prefix_path "${CMAKE_PREFIX_PATH}")
list(APPEND CMAKE_PREFIX_PATH "@CMAKE_PREFIX_PATH@")
find_dependency(absl CONFIG)
find_dependency(Protobuf CONFIG)
find_dependency(ONNX CONFIG)
find_dependency(nlohmann_json CONFIG)
find_dependency(hwy CONFIG)
find_dependency(miniz CONFIG)
find_dependency(Threads)
set(CMAKE_PREFIX_PATH "${ortopt_saved_prefix_path}")

include(${CMAKE_CURRENT_LIST_DIR}/ortopt-targets.cmake)
