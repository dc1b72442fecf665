add_layer(compiler kw_hardware kw_kernels nlohmann_json::nlohmann_json)

# The fixed parts of an emitted file's host code.
file(GLOB host_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/kernelwright/host/*.py)
set(host_script ${PROJECT_SOURCE_DIR}/cmake/host_definitions.py)
add_custom_command(OUTPUT host_definitions.inc DEPENDS ${host_script} ${host_files}
                   COMMAND ${Python_EXECUTABLE} ${host_script} host_definitions.inc ${host_files})
set_source_files_properties(host/host_support.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}
                            OBJECT_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/host_definitions.inc)

# The one layer whose speed users feel. The others wait on Python, and build twice as fast unoptimised.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
  target_compile_options(kw_compiler PRIVATE -O1)
endif()
