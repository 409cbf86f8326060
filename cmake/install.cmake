# `cmake --install`: the command, the static library, its headers, and what find_package(ortopt) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ortopt)
# A path that is rewritten on installing is padded with an empty entry, which means the working directory.
set_target_properties(ortopt PROPERTIES INSTALL_RPATH $<TARGET_FILE_DIR:ONNX::onnx> BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(ortopt_core PROPERTIES EXPORT_NAME ortopt)
target_compile_features(ortopt_core INTERFACE cxx_std_20)
target_link_options(ortopt_core INTERFACE -Wl,--allow-shlib-undefined)

install(TARGETS ortopt)
install(TARGETS ortopt_core EXPORT ortopt-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT ortopt-targets NAMESPACE ortopt:: DESTINATION ${package_dir})
configure_file(cmake/ortopt-config.cmake ortopt-config.cmake @ONLY)
write_basic_package_version_file(ortopt-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ortopt-config.cmake ${PROJECT_BINARY_DIR}/ortopt-config-version.cmake
        DESTINATION ${package_dir})

install(CODE "set(source_dir \"${PROJECT_SOURCE_DIR}\")
              set(staging_dir \"${PROJECT_BINARY_DIR}/include/ortopt\")")
install(SCRIPT cmake/stage_headers.cmake)
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/ortopt DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
