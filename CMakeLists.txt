cmake_minimum_required(VERSION 3.25)
project(kernelwright VERSION 0.1.0 LANGUAGES CXX)

option(KERNELWRIGHT_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

find_program(MOLD mold)
if(MOLD AND NOT SKBUILD)
  add_link_options(-fuse-ld=mold)
endif()

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
if(NOT SKBUILD AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python CACHE FILEPATH "The Python to build for")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
set(KERNELWRIGHT_MODULE_OPTIONS NB_SUPPRESS_WARNINGS NOMINSIZE)
if(SKBUILD)  # one wheel for every Python: the part of nanobind that depends on the release is a package of its own
  list(APPEND KERNELWRIGHT_MODULE_OPTIONS BACKEND_MODULE nanobind_backend)
endif()
include(cmake/Layer.cmake)

# Each layer depends only on earlier ones.
add_subdirectory(src/base)
add_subdirectory(src/syntax)
add_subdirectory(src/hardware)
add_subdirectory(src/kernels)
add_subdirectory(src/compiler)
add_subdirectory(src/worker)
add_subdirectory(src/judge)
add_subdirectory(src/store)
add_subdirectory(src/search)
add_subdirectory(src/data)
add_subdirectory(src/app)
add_subdirectory(src/bindings)

if(SKBUILD)
  include(cmake/Licences.cmake)
endif()
