# Under pip: installs the build's libraries into .deps/, as `make` does.
set(deps ${PROJECT_SOURCE_DIR}/.deps)
execute_process(COMMAND ${Python_EXECUTABLE} scripts/install_conda_env.py environment.yml ${deps}
                WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
list(PREPEND CMAKE_PREFIX_PATH ${deps})
set(CMAKE_CXX_COMPILER_LAUNCHER ${deps}/bin/ccache)
