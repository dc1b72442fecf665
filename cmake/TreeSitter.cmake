# Builds the static library tree_sitter, with Python's grammar. Distributions do not package the grammar, so pip fetches
# the makers' source archives. To build offline, put the two that tree-sitter.txt names in TREE_SITTER_ARCHIVES.
enable_language(C)
set(CMAKE_C_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(folder ${PROJECT_BINARY_DIR}/tree-sitter)
set(TREE_SITTER_ARCHIVES ${folder} CACHE PATH "Holds tree-sitter's source archives")

foreach(name tree-sitter-0.23.2 tree_sitter_python-0.23.6)
  if(NOT EXISTS ${TREE_SITTER_ARCHIVES}/${name}.tar.gz)
    execute_process(COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --dest ${TREE_SITTER_ARCHIVES}
                            --no-binary tree-sitter,tree-sitter-python -r ${CMAKE_CURRENT_LIST_DIR}/tree-sitter.txt
                    COMMAND_ERROR_IS_FATAL ANY)
  endif()
  if(NOT EXISTS ${folder}/${name})
    file(ARCHIVE_EXTRACT INPUT ${TREE_SITTER_ARCHIVES}/${name}.tar.gz DESTINATION ${folder})
  endif()
  list(APPEND unpacked ${folder}/${name})
endforeach()
list(GET unpacked 0 runtime)
list(GET unpacked 1 grammar)
string(APPEND runtime /tree_sitter/core/lib)

# The grammar's archive lacks the headers that it shares with the runtime.
file(COPY ${runtime}/src/alloc.h ${runtime}/src/array.h ${runtime}/src/parser.h ${runtime}/src/ts_assert.h
     DESTINATION ${grammar}/src/tree_sitter)
add_library(tree_sitter STATIC ${runtime}/src/lib.c ${grammar}/src/parser.c ${grammar}/src/scanner.c)
target_include_directories(tree_sitter SYSTEM PUBLIC ${runtime}/include PRIVATE ${runtime}/src)
target_compile_options(tree_sitter PRIVATE -O2 -w)
target_compile_definitions(tree_sitter PRIVATE NDEBUG)
