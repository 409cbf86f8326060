cmake_minimum_required(VERSION 3.24)
project(ortopt VERSION 0.1.0 LANGUAGES CXX)

option(ORTOPT_BUILD_TESTS "Build the unit tests" ON)
option(ORTOPT_BUILD_PYTHON "Build the Python module" OFF)
set(ORTOPT_SANITIZE "" CACHE STRING "With clang: address or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# GCC 12's optimizer sees faults in inlined vectors and optionals that have none.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-array-bounds
                    $<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-Wno-maybe-uninitialized>)
# conda-forge's libraries need its newer C++ runtime, which they find when the program starts.
add_link_options(-Wl,--as-needed -Wl,--allow-shlib-undefined)

if(SKBUILD)
  include(cmake/wheel_environment.cmake)
endif()
if(ORTOPT_BUILD_PYTHON)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
endif()
# With hidden symbols such code is as fast as any other, so the command and the module share one build of the library.
if(CMAKE_POSITION_INDEPENDENT_CODE)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
endif()

# cmake/ortopt-config.cmake lists those that users of the installed library need.
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(miniz CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS graph/*.cc io/*.cc passes/*.cc tools/*.cc)
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS tools/cli/*.cc)
list(REMOVE_ITEM library_sources "" ${cli_sources})

add_library(ortopt_core STATIC ${library_sources})
target_include_directories(ortopt_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(ortopt_core
  PUBLIC absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::node_hash_map
         absl::status_macros absl::statusor absl::str_format absl::strings absl::time nlohmann_json::nlohmann_json
  PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf $<BUILD_INTERFACE:Eigen3::Eigen> hwy::hwy miniz::miniz
          Threads::Threads ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS})

# The presets are built in, as {"name", "text"} pairs.
file(GLOB preset_files CONFIGURE_DEPENDS configs/*.json)
list(FILTER preset_files EXCLUDE REGEX "\\.schema\\.json$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${preset_files})
foreach(preset_file IN LISTS preset_files)
  cmake_path(GET preset_file STEM name)
  file(READ ${preset_file} text)
  string(APPEND presets "{\"${name}\", R\"json(${text})json\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/presets.inc CONTENT "@presets@" @ONLY)
set_source_files_properties(passes/pipeline.cc PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
set_source_files_properties(tools/version.cc PROPERTIES COMPILE_DEFINITIONS ORTOPT_VERSION="${PROJECT_VERSION}")

# The schemas that libonnx declares, so that each can be built alone instead of all at once.
find_path(ONNX_DEFS_DIR operator_sets.h PATH_SUFFIXES onnx/defs REQUIRED)
foreach(header operator_sets.h operator_sets_ml.h)
  file(STRINGS ${ONNX_DEFS_DIR}/${header} lines REGEX "^class ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME")
  string(REGEX REPLACE "class [A-Z_]+(\\([^)]*\\))[\\;]*" "ORTOPT_SCHEMA\\1\n" lines "${lines}")
  string(APPEND schemas "${lines}")
endforeach()
file(CONFIGURE OUTPUT generated/onnx_schemas.inc CONTENT "@schemas@" @ONLY)
set_source_files_properties(graph/onnx_schema.cc PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)

add_executable(ortopt ${cli_sources})
target_link_libraries(ortopt PRIVATE ortopt_core CLI11::CLI11)

add_executable(warm_call EXCLUDE_FROM_ALL bench/warm_call.cc)
target_link_libraries(warm_call PRIVATE ortopt_core)

if(ORTOPT_BUILD_TESTS)
  find_package(Catch2 3 CONFIG REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*.cc)
  list(FILTER test_sources EXCLUDE REGEX "/tests/fuzz/[^/]*$")
  add_executable(ortopt_tests ${test_sources})
  # Tests take longer to optimize than to run.
  target_compile_options(ortopt_tests PRIVATE -O0)
  target_link_libraries(ortopt_tests PRIVATE ortopt_core Catch2::Catch2WithMain)
endif()

if(ORTOPT_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(ORTOPT_SANITIZE)
  include(cmake/sanitize/sanitize.cmake)
elseif(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()
