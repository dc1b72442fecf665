add_layer(compiler kw_hardware kw_kernels nlohmann_json::nlohmann_json)

# The fixed parts of an emitted file's host code.
file(GLOB host_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/kernelwright/host/*.py)
embed_texts(host/host_support.cpp host_texts.inc ${host_files})

# The one layer whose speed users feel. The others wait on Python, and build twice as fast unoptimised.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
  target_compile_options(kw_compiler PRIVATE -O1)
endif()
