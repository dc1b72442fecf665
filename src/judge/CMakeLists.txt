find_package(Threads REQUIRED)
add_layer(judge kw_hardware nlohmann_json::nlohmann_json Threads::Threads)
