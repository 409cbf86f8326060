# The module is built beside links to the Python sources, so that build/python/ can be imported as it is.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(ortopt_python NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(ortopt_python PRIVATE ortopt_core)
set_target_properties(ortopt_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ortopt)

file(GLOB package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ortopt/*.py ortopt/*.pyi)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ortopt)
foreach(file IN LISTS package_files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${CMAKE_CURRENT_BINARY_DIR}/${file} SYMBOLIC)
endforeach()
