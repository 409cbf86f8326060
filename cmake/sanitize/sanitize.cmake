# Builds under clang's sanitizers. ORTOPT_SANITIZE is "address", which includes UBSan and the fuzzers, or "thread".
set(ignore_list ${CMAKE_CURRENT_LIST_DIR}/ignore.txt)
set(prefix_header ${CMAKE_CURRENT_LIST_DIR}/prefix.h)

if(ORTOPT_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=function,vptr)
  # The fuzzers know their formats, so tracing comparisons would only slow them.
  target_compile_options(ortopt_core
    PUBLIC -fno-sanitize-recover=all -fsanitize-ignorelist=${ignore_list}
           -fsanitize-coverage-ignorelist=${ignore_list} -fno-sanitize-coverage=indirect-calls,trace-cmp
    PRIVATE -O1)
elseif(ORTOPT_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "ORTOPT_SANITIZE is '${ORTOPT_SANITIZE}'; choose address or thread")
endif()

# NDEBUG is what abseil and protobuf were built with.
target_compile_definitions(ortopt_core PUBLIC NDEBUG _GLIBCXX_ASSERTIONS)
target_compile_options(ortopt_core BEFORE PUBLIC ${sanitizers} -gline-tables-only)
target_link_options(ortopt_core PUBLIC ${sanitizers} -fuse-ld=lld)
target_precompile_headers(ortopt_core PUBLIC ${prefix_header})

if(ORTOPT_SANITIZE STREQUAL "address")
  add_subdirectory(tests/fuzz)
endif()
