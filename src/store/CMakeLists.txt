add_layer(store kw_base nlohmann_json::nlohmann_json)
