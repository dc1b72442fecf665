add_layer(compiler kw_hardware kw_kernels nlohmann_json::nlohmann_json)
order_folders(ir lower rewrite space tile anchors fuse tiler host targets)

# The fixed parts of an emitted file's host code.
file(GLOB host_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/kernelwright/host/*.py)
embed_definitions(host/host_support.cpp host_definitions.inc ${host_files})
file(GLOB cuda_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/kernelwright/cuda_*.py)
embed_definitions(targets/cuda/cuda.cpp cuda_definitions.inc ${cuda_files})
# The functions that its kernels call.
embed_definitions(targets/triton/triton_ops.cpp triton_functions.inc targets/triton/triton_functions.py)
embed_definitions(targets/ascend/ascend_ops.cpp npu_functions.inc targets/ascend/npu_functions.py)
embed_definitions(targets/pallas/pallas_ops.cpp pallas_functions.inc targets/pallas/pallas_functions.py)
embed_definitions(targets/pallas/pallas_ops.cpp mosaic_functions.inc targets/pallas/mosaic/mosaic_functions.py
                  targets/pallas/mosaic/mosaic_products.py)

# The one layer whose speed users feel. The others wait on Python, and build twice as fast unoptimised.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
  target_compile_options(kw_compiler PRIVATE -O1)
endif()
