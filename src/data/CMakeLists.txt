add_layer(data kw_search nlohmann_json::nlohmann_json)
