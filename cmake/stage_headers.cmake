# Runs on installing. Copies the public headers, and those that they include, from `source_dir` to `staging_dir`.
# "graph/model.h" becomes "ortopt/graph/model.h", so that no folder of ours can shadow one of the user's.
cmake_policy(VERSION 3.24)

file(GLOB pending RELATIVE ${source_dir} ${source_dir}/graph/*.h ${source_dir}/passes/*.h ${source_dir}/tools/*.h)
list(FILTER pending EXCLUDE REGEX "internal|onnx_|simd|signatures|json_source")
set(own_header "\"((graph|io|passes|tools)/[^\"]+)\"")

file(REMOVE_RECURSE ${staging_dir})
while(pending)
  list(POP_FRONT pending header)
  if(NOT EXISTS ${staging_dir}/${header})
    file(READ ${source_dir}/${header} text)
    string(REGEX MATCHALL "#include ${own_header}" included "${text}")
    list(TRANSFORM included REPLACE "#include ${own_header}" "\\1")
    list(APPEND pending ${included})
    string(REGEX REPLACE "#include ${own_header}" "#include \"ortopt/\\1\"" text "${text}")
    file(WRITE ${staging_dir}/${header} "${text}")
  endif()
endwhile()
