find_package(CURL REQUIRED)
add_layer(search kw_compiler kw_judge kw_store nlohmann_json::nlohmann_json)
use_workers_in(search_tests)
target_link_libraries(kw_search PRIVATE CURL::libcurl)
