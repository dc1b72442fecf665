set(KERNELWRIGHT_WARNINGS -Wall -Wextra -Wshadow -Werror -Wno-missing-field-initializers)
if(SKBUILD)  # a newer compiler's new warning must not stop a user's install
  list(REMOVE_ITEM KERNELWRIGHT_WARNINGS -Werror)
endif()

if(KERNELWRIGHT_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
endif()

# precompile(TARGET [headers...]) halves Clang's time. GCC gains nothing from it.
function(precompile target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h ${ARGN})
    target_compile_options(${target} PRIVATE "SHELL:-Xclang -fno-pch-timestamp")
  endif()
endfunction()

# add_layer(NAME [libraries...]) builds the current folder as the library kw_NAME, and tests/cpp/NAME as NAME_tests.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(kw_${name} STATIC ${sources})
  target_include_directories(kw_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(kw_${name} PUBLIC ${KERNELWRIGHT_WARNINGS})
  target_link_libraries(kw_${name} PUBLIC fmt::fmt ${ARGN})
  list(LENGTH sources count)
  if(count GREATER 3)
    precompile(kw_${name})
  endif()

  file(GLOB_RECURSE tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/cpp/${name}/*.cpp)
  if(KERNELWRIGHT_TESTS AND tests)
    add_executable(${name}_tests ${tests})
    target_compile_options(${name}_tests PRIVATE -O0)
    target_link_libraries(${name}_tests PRIVATE kw_${name} GTest::gmock GTest::gtest_main rapidcheck)
    list(LENGTH tests count)
    if(count GREATER 2)
      precompile(${name}_tests <gmock/gmock.h>)
    endif()
    add_test(NAME ${name} COMMAND ${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
  endif()
endfunction()

# embed_texts(SOURCE OUTPUT files...) lets SOURCE include OUTPUT, which lists {"name", "text"} for each file.
function(embed_texts source output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(path ${ARGN})
    cmake_path(GET path FILENAME name)
    file(READ ${path} text)
    string(APPEND entries "{\"${name}\", R\"text(${text})text\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} CONTENT "@entries@" @ONLY)
  set_source_files_properties(${source} PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

# embed_definitions(SOURCE OUTPUT files...) lets SOURCE include OUTPUT, which lists these Python files' definitions.
function(embed_definitions source output)
  set(script ${PROJECT_SOURCE_DIR}/cmake/definitions.py)
  set(table ${CMAKE_CURRENT_BINARY_DIR}/${output})
  add_custom_command(OUTPUT ${table} DEPENDS ${script} ${ARGN} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
                     COMMAND ${Python_EXECUTABLE} ${script} ${table} ${ARGN})
  set_source_files_properties(${source} PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR} OBJECT_DEPENDS ${table})
endfunction()

# use_workers_in(TESTS) lets a layer's tests start Python workers, through tests/cpp/judge/server.h.
function(use_workers_in tests)
  if(TARGET ${tests})
    add_dependencies(${tests} _native _core)
    target_compile_definitions(${tests} PRIVATE KERNELWRIGHT_PYTHON="${Python_EXECUTABLE}"
                                                KERNELWRIGHT_ROOT="${PROJECT_SOURCE_DIR}")
  endif()
endfunction()
