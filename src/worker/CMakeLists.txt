# What runs inside workers. It is a module of its own, so that untrusted processes hold none of the judge.
find_library(SECCOMP_LIBRARY seccomp REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native ${KERNELWRIGHT_MODULE_OPTIONS} ${sources})
target_link_libraries(_native PRIVATE kw_base ${SECCOMP_LIBRARY} ${CMAKE_DL_LIBS})

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION kernelwright/worker)
else()
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/kernelwright/worker)
endif()
