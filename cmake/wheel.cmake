# Under pip: the module, the native command, and the libraries of both in ortopt/lib/.
find_program(PATCHELF patchelf REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

# From bin/ to the package, in each layout that pip installs into. The last is that of `pip install --target`.
set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
set(command_rpath lib/${python}/site-packages lib64/${python}/site-packages lib/${python}/dist-packages .)
list(TRANSFORM command_rpath REPLACE ".+" "$ORIGIN/../\\0/ortopt/lib")
set_target_properties(ortopt PROPERTIES INSTALL_RPATH "${command_rpath}")
set_target_properties(ortopt_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)

install(TARGETS ortopt DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS ortopt_python DESTINATION ${SKBUILD_PLATLIB_DIR}/ortopt)
install(CODE "set(patchelf \"${PATCHELF}\")
              set(deps \"${deps}\")
              set(built_module \"$<TARGET_FILE:ortopt_python>\")
              set(built_command \"$<TARGET_FILE:ortopt>\")
              set(module \"${SKBUILD_PLATLIB_DIR}/ortopt/$<TARGET_FILE_NAME:ortopt_python>\")
              set(command \"${SKBUILD_SCRIPTS_DIR}/ortopt\")
              set(library_dir \"${SKBUILD_PLATLIB_DIR}/ortopt/lib\")")
install(SCRIPT cmake/bundle_libraries.cmake)
