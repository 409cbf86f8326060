# Runs as the wheel is installed. Copies the libraries from `deps` into `library_dir`, under names of our own: a process
# loads one library of a name, and another package's libonnx or libprotobuf must not stand in for ours, nor ours for it.
# auditwheel does the same, but hides the command behind a Python script.
cmake_policy(VERSION 3.24...4.3)

# The C and C++ runtimes are the system's, and are shared with every other module.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${built_command} MODULES ${built_module} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|z)\\.so")

file(MAKE_DIRECTORY ${library_dir})
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  list(APPEND names ${name})
  list(APPEND renamings --replace-needed ${name} ortopt-${name})
  file(COPY_FILE ${library} ${library_dir}/ortopt-${name})
endforeach()

foreach(name IN LISTS names)
  foreach(edit IN ITEMS "--set-soname;ortopt-${name}" "--force-rpath;--set-rpath;$ORIGIN" "${renamings}")
    execute_process(COMMAND ${patchelf} ${edit} ${library_dir}/ortopt-${name} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endforeach()
execute_process(COMMAND ${patchelf} ${renamings} ${module} ${command} COMMAND_ERROR_IS_FATAL ANY)

# Their licences travel with them, as do those of the libraries that are only headers.
foreach(package libonnx libprotobuf libabseil libhwy miniz xxhash nlohmann_json cli11 eigen)
  file(GLOB record ${deps}/conda-meta/${package}-[0-9]*.json)
  file(READ ${record} text)
  string(JSON unpacked GET "${text}" extracted_package_dir)
  file(GLOB licences ${unpacked}/info/licenses/*)
  file(COPY ${licences} DESTINATION ${library_dir}/licenses/${package})
endforeach()
