include(${PROJECT_SOURCE_DIR}/cmake/TreeSitter.cmake)
add_layer(syntax kw_base)
target_link_libraries(kw_syntax PRIVATE tree_sitter)
