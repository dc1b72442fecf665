add_layer(search kw_compiler kw_store nlohmann_json::nlohmann_json)
