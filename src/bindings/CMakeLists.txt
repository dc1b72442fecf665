file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core ${KERNELWRIGHT_MODULE_OPTIONS} ${sources})
target_link_libraries(_core PRIVATE kw_app)
# These run in every call of a compiled module, so a development build optimises them too.
set_source_files_properties(bind_launcher.cpp bind_shortcut.cpp bind_snapshot.cpp PROPERTIES COMPILE_OPTIONS -O2)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION kernelwright)
else()
  # A development build works in place, with PYTHONPATH=python.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/kernelwright)
endif()
