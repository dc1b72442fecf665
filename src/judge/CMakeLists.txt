find_package(Threads REQUIRED)
add_layer(judge kw_hardware kw_syntax nlohmann_json::nlohmann_json Threads::Threads)

use_workers_in(judge_tests)

if(NOT SKBUILD)  # built with the rest, so that no figure is of an older judge
  add_executable(judge_batch ${PROJECT_SOURCE_DIR}/benchmarks/judge/batch.cpp)
  target_link_libraries(judge_batch PRIVATE kw_judge)
  add_dependencies(judge_batch _native)
endif()
