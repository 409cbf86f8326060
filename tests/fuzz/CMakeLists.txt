add_custom_target(fuzzers)
foreach(name model pipeline wire)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE ortopt_core ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
endforeach()

# The mutator is not under test, so it runs at full speed.
target_sources(model_fuzzer PRIVATE model_mutator.cc)
set_source_files_properties(model_mutator.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-sanitize=all;-O1;-Wno-unused-command-line-argument")
