# Puts the licences of the code that a wheel holds beside its own. wheel_backend.py gathers those in BUNDLED_LICENCES.
set(licences ${SKBUILD_METADATA_DIR}/licenses)
if(BUNDLED_LICENCES)
  install(DIRECTORY ${BUNDLED_LICENCES}/ DESTINATION ${licences})
endif()
install(DIRECTORY ${PROJECT_BINARY_DIR}/tree-sitter/ DESTINATION ${licences} FILES_MATCHING PATTERN LICENSE)
file(GLOB nanobind_licence ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${nanobind_licence} DESTINATION ${licences}/nanobind)
