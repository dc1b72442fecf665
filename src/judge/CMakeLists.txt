find_package(Threads REQUIRED)
add_layer(judge kw_hardware nlohmann_json::nlohmann_json Threads::Threads)

if(TARGET judge_tests)
  add_dependencies(judge_tests _native)
  target_compile_definitions(judge_tests PRIVATE KERNELWRIGHT_PYTHON="${Python_EXECUTABLE}"
                                                 KERNELWRIGHT_ROOT="${PROJECT_SOURCE_DIR}")
endif()

add_executable(judge_batch EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/judge/batch.cpp)
target_link_libraries(judge_batch PRIVATE kw_judge)
add_dependencies(judge_batch _native)
