add_layer(kernels kw_base)

# The templates and their launcher are part of every file that uses them, so the library holds their text.
file(GLOB texts CONFIGURE_DEPENDS device/*.cuh)
list(APPEND texts ${PROJECT_SOURCE_DIR}/python/kernelwright/cuda_launch.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${texts})
foreach(path ${texts})
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"text(${text})text\"},\n")
endforeach()
file(CONFIGURE OUTPUT texts.inc CONTENT "@entries@" @ONLY)
target_include_directories(kw_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
